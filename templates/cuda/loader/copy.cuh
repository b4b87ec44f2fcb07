{% set pieces = {16: "Chunk", 8: "u64", 4: "u32", 2: "u16"} %}
{% include "cuda/loader/copier.cuh" %}

// Every thread helps to fill the ring, {{ "one K block at a time" if design.stages == 1 else "STAGES - 1 blocks ahead of the one it multiplies, and across tiles" }}.
class Pipeline {
  const Arguments& args;
  Scheduler scheduler;
  Work work{};  // what is left of it
  Stage filling;
{% for side in sides.by_threads %}
{% if side.is_plain %}
  Copier<{{ side.struct }}, {{ pieces[side.tile.load_bytes] }}{{ ", true" if side.name == "up" }}> {{ side.name }};
{% else %}
  {{ "StripCopier" if side.is_weight else "Gatherer" }} {{ side.name }};
{% endif %}
{% endfor %}

  // When nothing is left to load, zeros go to a stage that nobody will read.
  DEVICE void begin_block() {
    if (work.blocks <= 0) {
      while (work.blocks <= 0 && scheduler.next(args, work)) {{ sides.gathered.name ~ ".begin_tile(args, work);" if sides.gathered else "{}" }}
      if (work.blocks == 0) ptx::let_next_kernel_start();
{% for side in sides.by_threads if side.is_plain %}
      {{ side.name }}.aim({args.{{ side.name }}, args.{{ side.name }}_ld, args.{{ side.name }}_batch_stride, args.{{ side.name }}_length, args.{{ side.name }}_lines}, work.{{ side.axis }}, work);
{% endfor %}
    }
{% for side in (sides.gathered, sides.left if weight) if side %}
    {{ side.name }}.aim(args, work);
{% endfor %}
  }

{% if sides.by_cp_async %}
  DEVICE bool is_ragged() const { return {{ sides.by_cp_async | join(".is_ragged() | ", attribute="name") }}.is_ragged(); }

  DEVICE void copy_ragged() {
    if (!is_ragged()) return;
{% for side in sides.by_cp_async %}
    {{ side.name }}.start_ragged(filling);
{% endfor %}
  }

{% endif %}
  DEVICE void copy(int part, int parts) {
{% if sides.by_cp_async and not main_loop.looks_ahead %}
    if (part == 0) copy_ragged();
{% endif %}
{% for side in sides.by_threads %}
{% if side.is_plain and side.is_held %}
    if (part == 0) {{ side.name }}.fetch();
{% else %}
    {{ side.name }}.start(filling, part, parts);
{% endif %}
{% endfor %}
  }

  DEVICE void end_block() {
{% if design.has_cp_async %}
    ptx::commit_copies();
{% endif %}
{% for side in sides.by_threads if side.is_held %}
    {{ side.name }}.land(filling);
{% endfor %}
{% for side in sides.by_threads if side.is_plain %}
    {{ side.name }}.advance();
{% endfor %}
    filling.advance();
    ++work.first_block;
    --work.blocks;
  }

 public:
{% if design.stages == 1 %}
  DEVICE Pipeline(const Arguments& args, u32) : args(args) {}

  DEVICE void wait(Stage) {
    begin_block();
    copy(0, 1);
    end_block();
{% if design.has_cp_async %}
    ptx::wait_for_copies<0>();
{% endif %}
    ptx::sync_block();
  }
  DEVICE void issue_copies(int, int) {}
  DEVICE void release(Stage) { ptx::sync_block(); }
  DEVICE void close() {}
{% elif main_loop.looks_ahead %}
  DEVICE Pipeline(const Arguments& args, u32) : args(args) {
#pragma unroll 1
    for (int block = 1; block < STAGES; ++block) {
      prepare_copies();
      issue_copies(0, 1);
    }
  }

  // One barrier says both that this stage has landed, and that the last is free to be filled. It may be repeated.
  DEVICE void wait(Stage) {
    ptx::wait_for_copies<STAGES - 2>();
    ptx::sync_block();
  }
  // All that is rare shares one branch, so the rest of a K block is straight code that ptxas spreads among the MMAs.
  DEVICE void prepare_copies() {
    if ((work.blocks <= 0) | is_ragged()) {
      begin_block();
      copy_ragged();
    }
  }
  DEVICE void issue_copies(int step, int steps) {
    copy(step, steps);
    if (step == steps - 1) end_block();
  }
  DEVICE void release(Stage) {}
  DEVICE void close() { ptx::wait_for_copies<0>(); }
{% else %}
  // A block ends only at the next wait, so that loads into registers have an epilogue's time to arrive.
  DEVICE Pipeline(const Arguments& args, u32) : args(args) {
#pragma unroll 1
    for (int block = 1; block < STAGES; ++block) {
      begin_block();
      copy(0, 1);
      if (block < STAGES - 1) end_block();
    }
  }

  // One barrier says both that this stage has landed, and that the last is free to be filled.
  DEVICE void wait(Stage) {
    end_block();
    begin_block();
{% if design.has_cp_async %}
    ptx::wait_for_copies<STAGES - 2>();
{% endif %}
    ptx::sync_block();
  }
  // The MMA calls this between its steps, so that the copies are issued while it is busy.
  DEVICE void issue_copies(int step, int steps) { copy(step, steps); }
  DEVICE void release(Stage) {}
{% if design.has_cp_async %}
  DEVICE void close() {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }
{% else %}
  DEVICE void close() {}
{% endif %}
{% endif %}
};
