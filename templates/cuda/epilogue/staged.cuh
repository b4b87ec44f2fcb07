// Sends a warp's subtiles to the output through the warp's own buffers, so warps never wait for one another.
class Writer {
  u32 slot = 0;

  // The warp copies `lines` lines of `length` units itself, with neighbouring lanes on neighbouring units.
  template <typename Unit, typename T>
  DEVICE static void copy(Buffer<T> buffer, T* target, i64 ld, i64 step, int lines, int length) {
    constexpr int UNITS = Buffer<T>::LINE_BYTES / sizeof(Unit), ACROSS = UNITS < 32 ? UNITS : 32, DOWN = 32 / ACROSS;
{# Chunks go one at a time where TMA takes most of them, or where shared tiles leave no registers. #}
{% set single_chunks = design.stores_by_tma or tiling.scheduler == "shared" %}
    // Each lane has TOGETHER lines in flight.
    constexpr int PASSES = Buffer<T>::LINES % DOWN{{ " || sizeof(Unit) == sizeof(Chunk)" if single_chunks }} ? 1 : Buffer<T>::LINES / DOWN;
    constexpr int TOGETHER = PASSES % 4 ? 2 - PASSES % 2 : 4;
    const int first_line = lane() / ACROSS;
#pragma unroll 1
    for (int unit = lane() % ACROSS; unit < length; unit += ACROSS) {
      T* address = target + first_line * ld + unit * step;
#pragma unroll 1
      for (int line = first_line; line < lines; line += TOGETHER * DOWN) {
        Unit units[TOGETHER];
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i)
          units[i] = ptx::load_shared<Unit>(buffer.address(line + i * DOWN, unit * sizeof(Unit)));
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i, address += DOWN * ld)
          if (i == 0 || line + i * DOWN < lines) ptx::store_global(reinterpret_cast<Unit*>(address), units[i]);
      }
    }
  }

 public:
  template <typename T>
  DEVICE Buffer<T> acquire(Warp warp) {
{% if design.stores_by_tma %}
    if (ptx::elect()) ptx::wait_for_stores<OUT_BUFFERS - 1>();
{% endif %}
    ptx::sync_warp();
    slot = slot + 1 == OUT_BUFFERS ? 0 : slot + 1;
{% if epilogue.output_dtypes | length > 1 %}
    return Buffer<T>(OUT_STAGING, (warp.index * OUT_BUFFERS + slot) * (sizeof({{ epilogue.widest }}) / sizeof(T)));
{% else %}
    return Buffer<T>(OUT_STAGING, warp.index * OUT_BUFFERS + slot);
{% endif %}
  }

  template <typename To, typename T>
  DEVICE static void send(const Arguments& args, Buffer<T> buffer, const Work& work, Warp warp, int subtile) {
    constexpr int PER_CHUNK = sizeof(Chunk) / sizeof(T), PER_WORD = (PER_CHUNK + 3) / 4;
    const Corner corner(work, warp, subtile);
{% if tiling.scheduler == "balanced" %}
    const int width = smaller(subtile_width(subtile), work.width - subtile_column(subtile));
{% else %}
    const int width = subtile_width(subtile);
{% endif %}
    const int length =
        smaller(OUT_TRANSPOSED ? MICROTILE_ROWS : width, (OUT_TRANSPOSED ? args.rows : args.columns) - corner.x);
    const int lines =
        smaller(OUT_TRANSPOSED ? width : MICROTILE_ROWS, {{ "work.end" if design.cuts_rows else "(OUT_TRANSPOSED ? args.columns : args.rows)" }} - corner.y);
    // TMA too clips a line only to a whole chunk, and would overrun a ragged end.
    const bool in_chunks = args.*To::ALIGNED && length % PER_CHUNK == 0;
    const auto copy_all = [&] {
      T* const target =
          args.*To::DATA + work.batch * args.*To::BATCH_STRIDE + corner.y * args.*To::LD + corner.x * args.*To::STEP;
      if (in_chunks) copy<Chunk>(buffer, target, args.*To::LD, PER_CHUNK, lines, length / PER_CHUNK);
      else if (PER_WORD > 1 && args.*To::STEP == 1 && (u64(target) / sizeof(T) | args.*To::LD | length) % PER_WORD == 0)
        copy<u32>(buffer, target, args.*To::LD, PER_WORD, lines, length / PER_WORD);
      else copy<T>(buffer, target, args.*To::LD, args.*To::STEP, lines, length);
      ptx::sync_warp();
    };

{% if design.stores_by_tma %}
    ptx::fence_async();
    ptx::sync_warp();
    if (length > 0 && lines > 0 && warp.out_row(subtile_fragment(subtile)) < OUT_ROWS) {
{% if design.cuts_rows %}
      // TMA knows where the matrix ends, but not where a group does.
      if (!in_chunks || width != SUBTILE_COLUMNS || lines < Buffer<T>::LINES) copy_all();
{% else %}
      if (!in_chunks || width != SUBTILE_COLUMNS) copy_all();
{% endif %}
      else if (ptx::elect())
        ptx::tma_store(buffer.start, args.*To::MAP, corner.x, corner.y, {{ 0 if design.cuts_rows else "work.batch" }}, args.out_policy);
    }
    if (ptx::elect()) ptx::commit_stores();  // a group for every buffer, even an empty one
{% else %}
    ptx::sync_warp();
    if (length > 0 && lines > 0) copy_all();
{% endif %}
  }

  template <typename To, typename T>
  DEVICE void store(const Arguments& args, const Packed<T>& packed, const Work& work, Warp warp, int subtile) {
    const Buffer<T> buffer = acquire<T>(warp);
    packed.write(buffer, subtile_width(subtile));
    send<To>(args, buffer, work, warp, subtile);
  }

{% if design.stores_by_tma %}
  // Shared memory must outlive the stores that read it.
  DEVICE static void drain() {
    if (ptx::elect()) ptx::wait_for_stores<0>();
  }
{% else %}
  DEVICE static void drain() {}
{% endif %}
};
