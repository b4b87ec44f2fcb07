// These locate a subtile in a warp's results. The last of each fragment may be narrower than the others.
{% set fragment, step = ("% OUT_FRAGMENTS", "/ OUT_FRAGMENTS") if epilogue.folds_down else ("/ SUBTILES_ACROSS", "% SUBTILES_ACROSS") %}
DEVICE constexpr int subtile_fragment(int subtile) { return subtile {{ fragment }}; }
DEVICE constexpr int subtile_column(int subtile) { return subtile {{ step }} * SUBTILE_COLUMNS; }
DEVICE constexpr int subtile_width(int subtile) {
  constexpr int rest = OUT_WARP_COLUMNS % SUBTILE_COLUMNS;
  return rest && subtile {{ step }} == SUBTILES_ACROSS - 1 ? rest : SUBTILE_COLUMNS;
}

// Says where a subtile starts in an array laid out like the output: x along a line of memory, y across the lines.
struct Corner {
  int x, y;

  DEVICE Corner(const Work& work, Warp warp, int subtile) {
    const int row = work.row + warp.out_row(subtile_fragment(subtile));
    const int column = work.column + warp.out_column() + subtile_column(subtile);
    x = OUT_TRANSPOSED ? row : column;
    y = OUT_TRANSPOSED ? column : row;
  }
};

template <typename V>
struct Microtile { V values[MICROTILE_VALUES]; };

// The formula takes the elements of an array of T in this type.
template <typename T>
using Widened = {{ "decltype(widen(T{}))" if formula.integers else "Value" }};

template <typename T, typename V>
DEVICE void store_result(T* address, V value) { ptx::store_global(address, narrow<T>(value, value).at[0]); }

// Names the arguments that say where an output lies.
{% for output in epilogue.outputs %}
struct Destination_{{ output.name }} {
  static constexpr auto DATA = &Arguments::{{ output.pointer }};
{% for part in ("ld", "step", "batch_stride", "aligned") + (("map",) if design.stores_by_tma else ()) %}
  static constexpr auto {{ part | upper }} = &Arguments::{{ output.prefix }}_{{ part }};
{% endfor %}
};
{% endfor %}
