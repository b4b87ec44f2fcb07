DEVICE u32 barrier(u32 array, u32 index) { return shared(array + 8 * index); }

// A stage is full when its loads have landed, and empty when every warp that they would overwrite has read it.
DEVICE u32 full(Stage stage) { return barrier(FULL_BARRIERS, stage.index); }
DEVICE u32 empty(Stage stage) { return barrier(EMPTY_BARRIERS, stage.index); }
{% if spare and spare.ready_barriers %}

// A full stage is ready for the consumers when the spare warps are done with it.
DEVICE u32 ready(Stage stage) { return barrier({{ spare.ready_barriers.name }}, stage.index); }
{% endif %}

{% if tiling.multicast %}
// Tells the blocks that load into this one, which are those in its row and column of the cluster. A lane tells each.
DEVICE void signal_empty(Stage stage) {
  const u32 down = lane() % CLUSTER_DOWN, across = lane() / CLUSTER_DOWN;
  if (across < CLUSTER_ACROSS && (down == rank_down() || across == rank_across()))
    ptx::arrive_at_peer(empty(stage), rank_k() * CLUSTER_DOWN * CLUSTER_ACROSS + lane());
}
{% else %}
DEVICE void signal_empty(Stage stage) {
  if (lane() == 0) ptx::arrive(empty(stage));
}
{% endif %}
{% if tiling.teams > 1 %}

// Two warpgroups take alternate tiles, and alternate at the tensor cores: one multiplies while the other stores.
struct OrderBarrier {
  u32 group, parity;
  bool mine;

  DEVICE explicit OrderBarrier(u32 group) : group(group), parity(group == 0), mine(group != 0) {}

  DEVICE bool next_is_mine() { return mine = !mine; }
  DEVICE void wait() const { ptx::wait(barrier(ORDER_BARRIERS, group), parity); }
  DEVICE void arrive() {
    ptx::sync_warp();  // with K = 0, a lane still waiting for this turn could miss it
    if (lane() == 0) ptx::arrive(barrier(ORDER_BARRIERS, group ^ 1));
    parity ^= 1;
  }
};
{% endif %}

// One thread runs this.
DEVICE void init_barriers() {
  for (u32 stage = 0; stage < STAGES; ++stage) {
    ptx::init_barrier(barrier(FULL_BARRIERS, stage), 1{{ " + GATHER_THREADS" if design.gather else " + %d" % spare.full_arrivals if spare and spare.full_arrivals }});
    ptx::init_barrier(barrier(EMPTY_BARRIERS, stage), TILE_WARPS * (CLUSTER_DOWN + CLUSTER_ACROSS - 1{{ " + %d" % spare.empty_arrivals if spare and spare.empty_arrivals }}));
{% if spare and spare.ready_barriers %}
    ptx::init_barrier(barrier({{ spare.ready_barriers.name }}, stage), SPARE_WARPS);
{% endif %}
  }
{% if tiling.teams > 1 %}
  for (u32 group = 0; group < 2; ++group) ptx::init_barrier(barrier(ORDER_BARRIERS, group), TILE_WARPS);
{% endif %}
{% if spare and spare.slot_barriers %}
  for (u32 slot = 0; slot < WORK_SLOTS; ++slot) {
{% for array, arrivals in spare.slot_barriers %}
    ptx::init_barrier(barrier({{ array.name }}, slot), {{ arrivals }});
{% endfor %}
  }
{% endif %}
{% if memory.in_buffers %}
  for (u32 buffer = 0; buffer < CONSUMER_WARPS * IN_BUFFERS; ++buffer)
    ptx::init_barrier(barrier(IN_BARRIERS, buffer), 1);
{% endif %}
  ptx::fence_barrier_init();
}
