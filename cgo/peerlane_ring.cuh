// SPDX-License-Identifier: Apache-2.0
/*
 * The kernel's side of a peerlane ring. It needs C++17 and compute capability 7.0,
 * and nothing of peerlane's at link time.
 *
 *	__global__ void consume(peerlane_ring_control *control)
 *	{
 *		peerlane::ring_consumer<peerlane::by_block> ring(control);
 *
 *		for (peerlane::ring_message message; ring.next(message);)
 *			ring.answer(message, work(message.data, message.length, message.reply));
 *	}
 *
 * Launch it on a non-blocking stream, with no more blocks than the GPU can run at
 * once: one that never starts holds up the ring. The host calls peerlane_ring_serve().
 *
 * The NIC rewrites a slot while the kernel runs. Ordinary loads see the new bytes, but
 * those through the read-only cache need not: use neither __ldg() nor a texture on a
 * slot, and pass no pointer into the ring as a const __restrict__ kernel argument.
 */
#ifndef PEERLANE_RING_CUH
#define PEERLANE_RING_CUH

#include <cuda/atomic>

#include "peerlane.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "peerlane_ring.cuh needs compute capability 7.0: give nvcc an -arch"
#endif

#define PEERLANE_RING_MAGIC 0x47524c50u

/* All that a kernel sees of whoever publishes. It grows only into its reserved fields. */
struct peerlane_ring_control {
	uint32_t magic, version;
	uint32_t slots, slot_size;
	uint32_t entries, reply_size; /* entries is a power of two */
	uint64_t slots_at, replies_at, entries_at;
	uint32_t reserved0[4];
	uint32_t stop; /* the only field that changes after the launch */
	uint32_t reserved1[15];
};

/*
 * Ticket t has entry t % entries. A word with a tag is valid for t once its top byte
 * holds (t / entries + 1) % 256.
 */
struct peerlane_ring_entry {
	uint64_t ready;   /* tag, 24 bits of length, 20 of sequence, 12 of slot */
	uint64_t number;  /* no tag; valid once ready is */
	uint64_t verdict; /* tag, and 1 for intact or 2 for overrun */
	uint64_t reserved0;
	uint64_t answer; /* the consumer's: tag, 24 bits of reply length, 32 of zero */
	uint64_t reserved1[3];
};

static_assert(sizeof(peerlane_ring_control) == 128 && sizeof(peerlane_ring_entry) == 64, "ABI");

namespace peerlane {

/*
 * The groups of threads that can consume a message together. A thread is number rank()
 * of size() in its group, and the group is number index() of count() in the grid.
 * share() gives every thread the first one's word, and is a barrier like sync().
 */

struct by_block {
	__device__ static unsigned rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
	__device__ static unsigned size() { return blockDim.x * blockDim.y * blockDim.z; }
	__device__ static unsigned index() { return (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
	__device__ static unsigned count() { return gridDim.x * gridDim.y * gridDim.z; }
	__device__ static void sync() { __syncthreads(); }

	__device__ static uint64_t share(uint64_t word)
	{
		__shared__ uint64_t shared;

		if (rank() == 0)
			shared = word;
		sync();
		word = shared;
		sync(); /* or the next share() could overtake a reader */
		return word;
	}
};

/* The block's size must be a multiple of 32. */
struct by_warp {
	__device__ static unsigned rank() { return by_block::rank() % 32; }
	__device__ static unsigned size() { return 32; }
	__device__ static unsigned index() { return by_block::index() * (by_block::size() / 32) + by_block::rank() / 32; }
	__device__ static unsigned count() { return by_block::count() * (by_block::size() / 32); }
	__device__ static void sync() { __syncwarp(); }

	__device__ static uint64_t share(uint64_t word)
	{
		sync(); /* a shuffle orders no memory */
		return __shfl_sync(0xffffffffu, word, 0);
	}
};

struct by_thread {
	__device__ static unsigned rank() { return 0; }
	__device__ static unsigned size() { return 1; }
	__device__ static unsigned index() { return by_block::index() * by_block::size() + by_block::rank(); }
	__device__ static unsigned count() { return by_block::count() * by_block::size(); }
	__device__ static void sync() {}
	__device__ static uint64_t share(uint64_t word) { return word; }
};

/* Its memory is the group's until the answer. Both pointers are aligned to 16 bytes. */
struct ring_message {
	const void *data;
	void *reply; /* reply_size bytes; null if that is 0 */
	uint32_t length, reply_size;
	uint32_t slot;
	uint32_t sequence; /* the 20 bits that came with it */
	uint64_t ticket;   /* counts the published messages from 0, with no gap whatever is lost */
};

enum class ring_verdict {
	intact,
	overrun, /* the sender came round to the slot too soon, and no reply went */
	unknown  /* the ring stopped first, or a later ticket's verdict has taken its place */
};

/*
 * Takes a ring's messages. The grid's groups take tickets in turn, and any beyond the
 * ring's number of entries get none. Every thread of a group makes the same calls.
 */
template <class Group> class ring_consumer {
public:
	/* To follow an earlier kernel, give the first ticket that it did not answer. Traps if control is no ring's. */
	__device__ explicit ring_consumer(peerlane_ring_control *control, uint64_t first_ticket = 0)
		: stop_(&control->stop), entries_(reinterpret_cast<peerlane_ring_entry *>(control->entries_at)),
		  slots_at_(control->slots_at), replies_at_(control->replies_at), ticket_(first_ticket + Group::index()),
		  slot_size_(control->slot_size), reply_size_(control->reply_size), entry_count_(control->entries),
		  stride_(Group::count() < entry_count_ ? Group::count() : entry_count_)
	{
		if (control->magic != PEERLANE_RING_MAGIC || control->version < 1 || by_block::size() % Group::size())
			__trap();
		lap_bits_ = __ffs(entry_count_) - 1;
	}

	/* Waits for the group's next message, which it must answer. Returns false once there will be none. */
	__device__ bool next(ring_message &message)
	{
		/* A group that waited more than a lap ahead could mistake an old tag for its own. */
		if (Group::index() >= stride_)
			return false;
		const uint64_t ready = await(entry(ticket_).ready, ticket_);

		if (ready >> tag_shift != tag(ticket_))
			return false;
		message.slot = ready & 0xfff;
		message.sequence = uint32_t(ready) >> 12;
		message.length = ready >> length_shift & length_mask;
		message.data = reinterpret_cast<const void *>(slots_at_ + uint64_t(message.slot) * slot_size_);
		message.reply = reinterpret_cast<void *>(replies_at_ + uint64_t(message.slot) * reply_size_);
		message.reply_size = reply_size_;
		message.ticket = ticket_;
		ticket_ += stride_;
		return true;
	}

	/*
	 * The sender's count of an unanswered message, lost ones included. It costs a read
	 * across PCIe, and single threads may call it.
	 */
	__device__ uint64_t number(const ring_message &message) const
	{
		return with_host<uint64_t>(entry(message.ticket).number).load(cuda::std::memory_order_relaxed);
	}

	/*
	 * Gives the slot back once all the group is here, and has the first reply_length bytes
	 * of the reply sent, if any. It is the first thread's length that counts. One beyond
	 * reply_size is counted in long_replies, and not sent.
	 */
	__device__ void answer(const ring_message &message, uint32_t reply_length = 0) const
	{
		const uint64_t length = reply_length < length_mask ? reply_length : length_mask;

		/* The barrier puts the other threads' reads and writes before the first one's release. */
		Group::sync();
		if (Group::rank() == 0)
			with_host<uint64_t>(entry(message.ticket).answer)
				.store(tag(message.ticket) << tag_shift | length << length_shift, cuda::std::memory_order_release);
	}

	/*
	 * After the answer, waits to hear whether the slot stayed intact. A kernel that keeps
	 * results asks this before it trusts them. If it asks before its next answer, and the
	 * number of groups is a power of two, no later verdict can get in the way.
	 */
	__device__ ring_verdict verdict(const ring_message &message) const
	{
		const uint64_t word = await(entry(message.ticket).verdict, message.ticket) ^ tag(message.ticket) << tag_shift;

		return word == 1 ? ring_verdict::intact : word == 2 ? ring_verdict::overrun : ring_verdict::unknown;
	}

private:
	template <class T> using with_host = cuda::atomic_ref<T, cuda::thread_scope_system>;

	static constexpr int tag_shift = 56, length_shift = 32;
	static constexpr uint32_t length_mask = (1u << 24) - 1;
	/* Each look at stop delays the next poll by a read across PCIe. */
	static constexpr unsigned polls_per_stop = 256;

	__device__ peerlane_ring_entry &entry(uint64_t ticket) const { return entries_[ticket & (entry_count_ - 1)]; }
	__device__ uint64_t tag(uint64_t ticket) const { return ((ticket >> lap_bits_) + 1) & 0xff; }

	/*
	 * Returns a word once it has lost the tag of the lap before, or the ring has stopped.
	 * The first thread's acquire and the barrier after it are what keep the group's
	 * ordinary loads from finding an earlier lap's bytes in the multiprocessor's cache.
	 */
	__device__ uint64_t await(uint64_t &word, uint64_t ticket) const
	{
		const uint64_t stale = (tag(ticket) - 1) & 0xff;
		uint64_t seen = 0;

		if (Group::rank() == 0) {
			bool stopped = false;

			/* One more poll follows the stop, for what was published just before it. */
			for (unsigned polls = 1;; polls++) {
				seen = with_host<uint64_t>(word).load(cuda::std::memory_order_acquire);
				if (seen >> tag_shift != stale || stopped)
					break;
				if (polls % polls_per_stop == 0)
					stopped = with_host<uint32_t>(*stop_).load(cuda::std::memory_order_acquire);
			}
		}
		return Group::share(seen);
	}

	uint32_t *stop_;
	peerlane_ring_entry *entries_;
	uint64_t slots_at_, replies_at_, ticket_;
	uint32_t slot_size_, reply_size_, entry_count_, stride_, lap_bits_;
};

/* ---- NVQLink's RPC. Arguments and results are aligned to 8 bytes. ---- */

/* The ID of the function with that name, as peerlane_rpc_function() gives it. It can label a case. */
__host__ __device__ constexpr uint32_t rpc_function(const char *name)
{
	uint32_t hash = 2166136261u;

	for (; *name; name++)
		hash = (hash ^ static_cast<unsigned char>(*name)) * 16777619u;
	return hash;
}

/*
 * Copies out a message's header. Returns false unless it is a request whose arguments
 * are all there. During an overrun threads may disagree, so hang no barrier on it.
 */
__device__ inline bool rpc_parse(const ring_message &message, peerlane_rpc_request &request)
{
	if (message.length < sizeof(request))
		return false;
	request = *static_cast<const peerlane_rpc_request *>(message.data);
	return request.magic == PEERLANE_RPC_REQUEST && request.length <= message.length - sizeof(request);
}

__device__ inline const void *rpc_arguments(const ring_message &message)
{
	return static_cast<const peerlane_rpc_request *>(message.data) + 1;
}

/* Whether the reply has room for a response with length bytes of results. */
__device__ inline bool rpc_fits(const ring_message &message, uint32_t length)
{
	return sizeof(peerlane_rpc_response) + length <= message.reply_size;
}

__device__ inline void *rpc_results(const ring_message &message)
{
	return static_cast<peerlane_rpc_response *>(message.reply) + 1;
}

/*
 * Has the group's first thread write the header of a response, and returns the length to
 * answer with. A response that does not fit gets no header, and is counted in long_replies.
 */
template <class Group>
__device__ uint32_t rpc_respond(const ring_message &message, const peerlane_rpc_request &request, int32_t status, uint32_t length)
{
	if (!rpc_fits(message, length))
		return UINT32_MAX;
	if (Group::rank() == 0)
		*static_cast<peerlane_rpc_response *>(message.reply) = { PEERLANE_RPC_RESPONSE, status, length, request.id, request.timestamp };
	return sizeof(peerlane_rpc_response) + length;
}

} // namespace peerlane

#endif /* PEERLANE_RING_CUH */
