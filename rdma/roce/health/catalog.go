package health

import "math"

// A place is where the kernel keeps counters.
type place int

const (
	hardware    place = iota // the port's hw_counters, named by the driver
	standard                 // the port's counters, named by InfiniBand's specification
	interfaceOf              // ethtool's statistics of each link
	perPriority              // the same, with %d for each priority that matters
	wholeLink                // the same, of links that have no PFC
)

// A source is one driver's name for a counter, or several names whose values add up.
type source struct {
	place place
	names []string
	// wraps marks one of 32 bits. One that has a ceiling stays there instead.
	wraps   bool
	ceiling uint64
	scale   uint64
}

func from(p place, names ...string) source { return source{place: p, names: names, scale: 1} }
func hw(names ...string) source            { return from(hardware, names...) }

func hw32(name string) source {
	s := hw(name)
	s.wraps = true
	return s
}

// pma is one of InfiniBand's counters. Those of traffic have 64 bits on all but old NICs.
func pma(name string, ceiling, scale uint64) source {
	return source{place: standard, names: []string{name}, ceiling: ceiling, scale: scale}
}

// An entry defines a counter. The first of its sources that a NIC has is used.
type entry struct {
	name, kind, unit string
	// only is the one transport that has it, if any, and vital one on which no port is healthy without it.
	only, vital string
	sources     []source
}

const (
	traffic    = "traffic"
	loss       = "loss"
	receiver   = "receiver"
	pause      = "pause"
	congestion = "congestion"
)

// catalog names the sources in the order mlx5, bnxt_re, irdma, Soft-RoCE, where
// they differ. Recent versions of bnxt_re use mlx5's names.
var catalog = []entry{
	{"bytes_sent", traffic, "bytes", "", "", []source{hw("tx_bytes"), hw("ip4OutOctets", "ip6OutOctets"), pma("port_xmit_data", math.MaxUint32, 4)}},
	{"bytes_received", traffic, "bytes", "", "", []source{hw("rx_bytes"), hw("ip4InOctets", "ip6InOctets"), pma("port_rcv_data", math.MaxUint32, 4)}},
	{"packets_sent", traffic, "packets", "", "", []source{hw("tx_pkts"), hw("ip4OutPkts", "ip6OutPkts"), hw("sent_pkts"), pma("port_xmit_packets", math.MaxUint32, 1)}},
	{"packets_received", traffic, "packets", "", "", []source{hw("rx_pkts"), hw("ip4InPkts", "ip6InPkts"), hw("rcvd_pkts"), pma("port_rcv_packets", math.MaxUint32, 1)}},

	{"out_of_sequence", loss, "packets", "", roce, []source{hw32("out_of_sequence"), hw("oos_drop_count"), hw("Rcvd Out of order packets"), hw("out_of_seq_request")}},
	{"sequence_naks", loss, "packets", "", roce, []source{hw32("packet_seq_err"), hw("seq_err_naks_rcvd"), hw("Nak Sequence Error"), hw("rcvd_seq_err")}},
	{"missing_responses", loss, "events", "", "", []source{hw32("implied_nak_seq_err"), hw("missing_resp"), hw("Nak Sequence Error Implied")}},
	{"ack_timeouts", loss, "events", "", "", []source{hw32("local_ack_timeout_err"), hw("to_retransmits"), hw("RTO")}},
	{"retransmissions", loss, "events", "", "", []source{hw32("roce_adp_retrans"), hw("completer_retry_err")}},
	{"no_receive_posted", receiver, "packets", "", "", []source{hw32("out_of_buffer"), hw("rx_out_of_buffer"), hw("RNR sent"), hw("send_rnr_err")}},
	{"receive_discards", loss, "packets", roce, "", []source{from(perPriority, "rx_prio%d_discards"), hw("rx_roce_discards"), hw("ip4InDiscards", "ip6InDiscards")}},
	{"send_discards", loss, "packets", "", infiniBand, []source{hw("tx_roce_discards"), pma("port_xmit_discards", math.MaxUint16, 1)}},
	{"receive_errors", loss, "packets", "", infiniBand, []source{
		from(interfaceOf, "rx_crc_errors_phy"), from(interfaceOf, "rx_fcs_err_frames"), from(interfaceOf, "rx_crc_errors.nic"), pma("port_rcv_errors", math.MaxUint16, 1)}},
	{"link_downs", loss, "events", "", "", []source{from(interfaceOf, "link_down_events_phy"), hw("link_downed"), pma("link_downed", math.MaxUint8, 1)}},

	{"pauses_received", pause, "packets", roce, roce, []source{
		from(wholeLink, "rx_global_pause"), from(wholeLink, "rx_pause_frames"), from(wholeLink, "link_xoff_rx.nic"),
		from(perPriority, "rx_prio%d_pause"), from(perPriority, "rx_pfc_ena_frames_pri%d"), from(perPriority, "rx_priority_%d_xoff.nic")}},
	{"pauses_sent", pause, "packets", roce, roce, []source{
		from(wholeLink, "tx_global_pause"), from(wholeLink, "tx_pause_frames"), from(wholeLink, "link_xoff_tx.nic"),
		from(perPriority, "tx_prio%d_pause"), from(perPriority, "tx_pfc_ena_frames_pri%d"), from(perPriority, "tx_priority_%d_xoff.nic")}},
	{"time_paused", pause, "microseconds", roce, "", []source{
		from(wholeLink, "rx_global_pause_duration"), from(perPriority, "rx_prio%d_pause_duration"), from(perPriority, "pfc_pri%d_rx_duration_us")}},
	{"time_pausing", pause, "microseconds", roce, "", []source{
		from(wholeLink, "tx_global_pause_duration"), from(perPriority, "tx_prio%d_pause_duration"), from(perPriority, "pfc_pri%d_tx_duration_us")}},
	{"pause_storms", pause, "events", roce, "", []source{from(interfaceOf, "tx_pause_storm_warning_events", "tx_pause_storm_error_events")}},
	{"credit_waits", pause, "ticks", infiniBand, infiniBand, []source{pma("port_xmit_wait", math.MaxUint32, 1)}},

	{"ecn_marks", congestion, "packets", roce, "", []source{hw("np_ecn_marked_roce_packets"), hw("rx_ecn_marked_pkts"), hw("RxECNMrkd")}},
	{"cnps_sent", congestion, "packets", roce, "", []source{hw("np_cnp_sent"), hw("np_cnp_pkts"), hw("tx_cnp_pkts"), hw("cnpSent")}},
	{"cnps_received", congestion, "packets", roce, "", []source{hw("rp_cnp_handled"), hw("rx_cnp_pkts"), hw("cnpHandled")}},
	{"pcie_stalls", congestion, "events", roce, "", []source{from(interfaceOf, "outbound_pci_stalled_wr_events")}},
}
