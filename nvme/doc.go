// Package nvme knows the machine's storage. [Inspect] finds the drives under a
// file, their limits, and whether they may do DMA into a GPU.
package nvme
