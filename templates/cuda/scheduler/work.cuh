// A work item is one tile of one matrix of the batch, over a range of K blocks.
struct Work {
  int batch, row, column;
  int first_block, blocks;
{% if tiling.scheduler == "balanced" %}
  int width;
{% if plan.finishers %}
  bool ends_short_panel;  // other panels have a further tile
{% endif %}
{% endif %}
{% if design.cuts_rows %}
  int end;  // where its group's rows of A end. `batch` is the group
{% elif design.cuts_k %}
  int start, padding;  // its group's first line along K, and the lines of zeros that come before it in block 0
{% endif %}
  u32 down, across;  // the cluster's tile, counted within the matrix
{% if tiling.reduction == "workspace" %}
  u32 shared_tile, sharer;  // these three are set if the range is not all of K
  bool is_last;             // this block has no further work
{% endif %}
};

DEVICE int smaller(int x, int y) { return x < y ? x : y; }
DEVICE int larger(int x, int y) { return x > y ? x : y; }
DEVICE u32 lane() { return ptx::thread_index() % 32; }

DEVICE u32 cluster_index() { return ptx::block_index() / CLUSTER_SIZE; }
DEVICE u32 cluster_count() { return ptx::block_count() / CLUSTER_SIZE; }
DEVICE u32 rank() { return ptx::block_index() % CLUSTER_SIZE; }
DEVICE u32 rank_down() { return rank() % CLUSTER_DOWN; }
DEVICE u32 rank_across() { return rank() / CLUSTER_DOWN % CLUSTER_ACROSS; }
DEVICE u32 rank_k() { return rank() / (CLUSTER_DOWN * CLUSTER_ACROSS); }
