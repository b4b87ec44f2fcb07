"""What each thing that `counts` counts costs."""

from typing import NamedTuple


class Weights(NamedTuple):
    """Each is in nanoseconds, or else a factor. A line is 128 bytes. The defaults are a fit's first guess."""

    # A launch.
    launch: float = 1200
    crowded_launch: float = 400  # further, if it cannot start on the SMs that the last one left idle
    cluster_launch: float = 300
    first_stage: float = 1  # for each line of a stage, before the first MMA can start

    # Arithmetic: a factor on its time at the datasheet rate.
    wgmma: float = 0.93
    mma_sync: float = 1.5
    mma_sync_fp64: float = 1.05
    simt: float = 1.05
    mma_sync_edge: float = 4  # further, for each operand element that a warp reads for one product
    simt_edge: float = 1  # and that a thread reads

    # A K block.
    mma_read: float = 0.4  # for each line that the MMAs read from shared memory
    scale: float = 10  # for each block scale that a thread is handed
    scale_latency: float = 400  # of their load, which is only one block ahead
    promotion: float = 20  # for each short sum
    promotion_wait: float = 60  # for each that a lone warpgroup waits for
    synchronous_block: float = 40  # of mma_sync or simt
    copied_line: float = 0.6  # for each line that simt loads without TMA
    intake: float = 1  # for each line that reaches an SM
    multicast_intake: float = 0.1  # further, in a cluster that shares lines
    k_group_request: float = 1.2  # the least for each line that an SM asks for, with groups along K
    gathered_run: float = 3.3  # for each run of adjacent bytes that a producer fetches through an index
    overhang: float = 2  # further, for each that lies past the matrix
    handover: float = 100  # of a stage, through both its barriers
    latency: float = 900  # of a load, which the ring's other stages must cover
    multicast_latency: float = 150  # further, while a stage waits for a peer's consumers too
    grouped_latency: float = 85  # further, since few tiles share a group's operands and more loads miss L2
    request: float = 0.5  # for each line that an SM asks L2 for
    crowded_request: float = 0.2  # further, if the SM that shares its port works too
    common_request: float = 0.5  # further, for a line of a narrow B that all the SMs ask for together
    miss: float = 1.2  # for each that waits for DRAM
    crowded_miss: float = 1.2
    balanced_miss: float = 0.6  # further, where tiles of unlike widths drift apart
    l2: float = 0.01  # for each that any SM asks for
    straddle: float = 1  # further requests for a line that crosses a cache line

    # Warps of mma_sync that load and store for themselves. The first ones are an SM's times to issue.
    warp_block: float = 10  # for each warp and K block
    warp_copy: float = 2  # for each cp.async
    warp_load: float = 2  # for each load into registers
    warp_tile: float = 40  # for each warp and tile
    warp_result: float = 0.03
    warp_store: float = 1  # for each store
    warp_sharing: float = 0.12  # further arithmetic, where shared tiles keep it from looking ahead
    enough_warps: float = 5  # on an SM, to keep its tensor cores busy
    warp_request: float = 0.5  # for each line that is asked for
    warp_straddle: float = 0.5  # further, if it crosses a cache line
    warp_read: float = 1.05  # a factor on the memory's time at the datasheet rate
    warp_write: float = 1.1
    warp_stream: float = 0.4  # further, for each idle SM over the busy ones
    warp_hot_read: float = 2  # as hot_read, below
    warp_latency: float = 700  # of a K block's loads
    warp_overlap: float = 3  # the norm by which the times of issue, latency, L2 and memory combine
    warp_launch: float = 1800
    cold_copy: float = 10  # for each load of a warp's first K block

    # Energy, as the time in which the power limit supplies it. The first ones are factors, like those above.
    wgmma_energy: float = 1.5
    wgmma_fp8_energy: float = 1.5
    wgmma_int8_energy: float = 1.3
    wgmma_tf32_energy: float = 1.5
    mma_sync_energy: float = 1.8
    mma_sync_fp64_energy: float = 0.8
    simt_energy: float = 1.2
    memory_energy: float = 0.4
    mma_read_energy: float = 0.2
    intake_energy: float = 0.2
    request_energy: float = 0.3
    throttling: float = 0.4  # the power to which the clock follows an excess of it

    # Memory: a factor on its time at the datasheet rate.
    memory_read: float = 1.05
    memory_write: float = 1.1
    shared_read: float = 0.4  # further, for an operand that several clusters stream
    read_run: float = 20  # in bytes, for each run of adjacent ones
    write_run: float = 100
    memory_stream: float = 0.15  # further, as fewer of the SMs ask
    uneven_stream: float = 0.2  # further, as fewer of the ports serve two SMs
    shown_blocks: float = 0.25  # the share of the K blocks' time that a stream cannot hide
    hot_read: float = 6  # in nanoseconds, for each request for a line of L2 that many SMs ask for in pieces
    repack: float = 1.15
    repack_launch: float = 1500

    # A tile's epilogue.
    tile: float = 400
    result: float = 0.015  # to round and stage one
    operation: float = 0.015  # for each operation on one result
    operand: float = 8  # for each line of per-element operands, beyond those of one 16-bit residual
    store: float = 0.7  # for each line of output that goes in chunks
    copy: float = 0.12  # for each result that is copied alone
    narrow_piece: float = 250  # for each 64 rows of a tile whose width is no whole number of lines
    balanced_store: float = 0.015  # for each result of a tile whose width varies
    shown_store: float = 0.5  # the share of a deferred store that still shows
    prompt_store: float = 0.04  # for each result of a tile that CuTe stores before the next one starts
    last_result: float = 0.05  # for each result of a block's last tile
    lone_result: float = 0.03  # further, if one warpgroup has them all
    last_pingpong: float = 1.2  # its last epilogue has half the warps, and nothing to hide behind

    # Sums over K slices.
    cluster_sum: float = 1500
    cluster_part: float = 200
    cluster_sum_result: float = 0.2
    workspace_sum: float = 1500
    workspace_part: float = 200
    workspace_sum_result: float = 0.06  # for each part
    summing_launch: float = 2400  # of the kernel that adds up many slices
    summing_part: float = 3
    summing_output: float = 0.8  # for each result of the product, over the SMs
    summing_result: float = 0.15  # for each that an SM writes and reads back
    sliced_line: float = 0.1  # further, for each line that such a slice loads outside a cluster
    skew: float = 1  # for each line asked for while blocks are at different places along K
