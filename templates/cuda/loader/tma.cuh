// Fills the ring, one K block at a time and across tiles. {{ "The producer's warps run it" if design.gather else "One warp runs it" if design.loading_warps else "One thread runs it" }}.
class Loader {
  Scheduler scheduler;
  Work work{};  // what is left of it
  Stage stage;
{% if design.gather %}
  Gatherer gatherer;
  bool has_begun = false;
{% endif %}

  template <typename Tile>
  DEVICE void fetch(const Boxes<Tile>& boxes, int batch, u32 peer, u32 rank_step) const {
    boxes.for_each(work.first_block, peer, [&](u32 offset, const TensorMap* map, int x, int y) {
      const u32 target = stage.address<Tile>() + offset;
{% if design.cuts_k %}
      y -= work.padding;  // `batch` is the group's first line, and TMA fills the lines before that with zeros
{% endif %}
      if constexpr (Tile::MULTICAST == 1) {
        ptx::tma_load(target, map, x, y, batch, full(stage));
      } else {
        const u32 every_step = ((1 << rank_step * Tile::MULTICAST) - 1) / ((1 << rank_step) - 1);
        ptx::tma_multicast(target, map, x, y, batch, full(stage), every_step << (rank() - peer * rank_step));
      }
    });
  }
{% if not design.grouped %}

  // The `readers` clusters that need this tile take its first K blocks in turn: a repeated prefetch costs as
  // much as a load.
  template <typename Tile>
  DEVICE void prefetch(const Boxes<Tile>& boxes, int batch, u32 peer, u32 reader, u32 readers) const {
    boxes.prefetch_maps();
    const u32 end = smaller(work.blocks, smaller(readers, PREFETCH_DEPTH) * Tile::PREFETCH_BLOCKS);
#pragma unroll 1
    for (u32 block = reader; block < end; block += readers)
      boxes.for_each(work.first_block + block, peer,
                     [&](u32, const TensorMap* map, int x, int y) { ptx::tma_prefetch(map, x, y, batch); });
  }
{% endif %}

 public:
  DEVICE bool find_block(const Arguments& args) {
    while (work.blocks == 0)
      if (!scheduler.next(args, work)) return false;
    return true;
  }

{% if design.grouped %}
  // Which tile comes first is not known until the previous kernel has ended.
  DEVICE void prefetch(const Arguments& args) {
    if (args.k_blocks == 0) return;  // and there are no maps
{% for side in sides.by_tma %}
    Boxes<{{ side.struct }}>(args, 0).prefetch_maps();
{% endfor %}
  }
{% else %}
  // Warms L2 while the previous kernel ends. L2 is coherent, so that kernel may still write these operands.
  DEVICE void prefetch(const Arguments& args) {
    if (!find_block(args)) return;
{% for side in sides.by_tma %}
    prefetch(Boxes<{{ side.struct }}>(args, work.{{ side.axis }}), work.batch * args.{{ side.name }}_batched, rank_{{ side.shared }}(), work.{{ side.shared }},
             args.tiles_{{ side.shared }});
{% endfor %}
  }
{% endif %}

  // Loads {{ "the K blocks that one load of indices serves" if design.gather else "the next K block, or all that are left of its tile" }}. Returns false once nothing is left to load.
  template <bool WHOLE_TILE>
  DEVICE bool load(const Arguments& args) {
    if (!find_block(args)) {
      ptx::let_next_kernel_start();
      return false;
    }
{% if design.gather %}
    const bool leads = ptx::shuffle(ptx::thread_index() / 32, 0) == CONSUMER_WARPS;
    if (!has_begun) gatherer.look_ahead(args, work, work.first_block);
    has_begun = true;
    // A load of indices can queue behind the copies before it. So those of the next call, even if that has another
    // tile, start here. They stay out of the loop, where ptxas would wait for them in every K block.
    const int kept = gatherer.take_indices(args, work);
    Work next = work;
    next.first_block += work.blocks - kept, next.blocks = kept;
    while (next.blocks == 0 && scheduler.next(args, next)) {}
    gatherer.look_ahead(args, next, next.first_block);
{% endif %}
{% for side in sides.by_tma %}
    const Boxes<{{ side.struct }}> {{ side.name }}(args, work.{{ side.axis }});
{% endfor %}
    const u32 bytes = {{ sides.by_tma | join(".bytes() + ", attribute="name") }}.bytes();  // the boxes that peers send count too
#pragma unroll 1
    for ({{ "const int kept = WHOLE_TILE ? 0 : work.blocks - 1" if not design.gather }}; work.blocks > kept; --work.blocks, ++work.first_block) {
{% if design.gather %}
      gatherer.aim(args, work);
{% endif %}
      ptx::{{ "wait_for_peers" if tiling.multicast else "wait" }}(empty(stage), stage.parity ^ 1);
{% set issue %}
ptx::arrive_expecting(full(stage), bytes);
{% for side in sides.by_tma %}
fetch({{ side.name }}, {{ "work.start" if design.cuts_k else "work.batch * args.%s_batched" % side.name }}, rank_{{ side.shared }}(), {{ "CLUSTER_DOWN" if side.shared == "across" else 1 }});
{% endfor %}
{% endset %}
{% if design.loading_warps %}
      if ({{ "leads && " if design.gather }}ptx::elect()) {
        {{ issue | trim | indent(8) }}
      }
{% else %}
      {{ issue | trim | indent(6) }}
{% endif %}
{% if design.gather %}
      gatherer.start(stage, 0, 1);
      ptx::arrive_after_copies(full(stage));
{% elif design.cuts_rows and design.has_producer and not design.has_dispatcher %}
      scheduler.search(args, /*is_one_step=*/true);  // for the next tile, while the ring is full
{% endif %}
      stage.advance();
    }
{% if design.gather %}
    work = next;
{% endif %}
    return true;
  }

  // Peers signal this block's barriers, so it must outlive their last release.
  DEVICE void await_peers() {
#pragma unroll 1
    for (int lap = 0; lap < STAGES; ++lap, stage.advance()) ptx::wait_for_peers(empty(stage), stage.parity ^ 1);
  }
};

{% if design.has_producer %}
// This is a consumer warp's end of the ring.
class Pipeline {
 public:
  DEVICE Pipeline(const Arguments&, u32) {}

{% if design.gather and family.is_asynchronous %}
  DEVICE void wait(Stage stage) {
    ptx::wait(full(stage), stage.parity);
    ptx::fence_async();  // cp.async writes through the generic proxy, and wgmma reads through the asynchronous one
  }
{% else %}
  DEVICE void wait(Stage stage) { ptx::wait({{ "ready" if spare and spare.ready_barriers else "full" }}(stage), stage.parity); }
{% endif %}
  DEVICE void issue_copies(int, int) {}
  DEVICE void release(Stage stage) {
{% if not family.is_asynchronous %}
    ptx::fence_async();  // or the next load could overtake a read that is still under way
    ptx::sync_warp();
{% endif %}
    signal_empty(stage);
  }
  DEVICE void close() {}
};
{% else %}
// This is a consumer warp's end of the ring. One thread also loads: a whole ring at first, and then
// a K block for each release.
class Pipeline {
  const Arguments& args;
  const u32 warp;
  Loader loader;

  template <typename Job>
  DEVICE void as_loader(Job job) {
    if (warp == 0{{ " && ptx::elect()" if not design.loading_warps }}) job();
    ptx::sync_warp();
  }

 public:
  DEVICE Pipeline(const Arguments& args, u32 warp) : args(args), warp(warp) {
    as_loader([&] {
#pragma unroll 1
      for (int block = 0; block < STAGES; ++block) loader.load<false>(args);
    });
  }

  DEVICE void wait(Stage stage) { ptx::wait(full(stage), stage.parity); }
  DEVICE void release(Stage stage) {
    signal_empty(stage);
    ptx::sync_warp();
    as_loader([&] { loader.load<false>(args); });
  }
  DEVICE void close() {{ "{ as_loader([&] { loader.await_peers(); }); }" if tiling.multicast else "{}" }}
};
{% endif %}
