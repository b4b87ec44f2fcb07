// A slot of the queue holds a tile, or a negative group if none is left.
struct alignas(16) Slot { int group, row, column, end; };

// A search in the producer would hold up its loads. So this warp searches, a few tiles ahead of the others.
DEVICE void dispatch(const Arguments& args, u32) {
  GroupSearch search;
  ptx::wait_for_previous_kernel();
  Work work{};
  for (u32 count = 0; work.batch >= 0; ++count) {
    if (!search.next(args, work)) work.batch = -1;
    const u32 slot = count % WORK_SLOTS;
    if (ptx::elect()) {
      ptx::wait(barrier(TAKEN_BARRIERS, slot), count / WORK_SLOTS % 2 ^ 1);
      ptx::store_shared(shared(WORK_QUEUE + slot * sizeof(Slot)), Slot{work.batch, work.row, work.column, work.end});
      ptx::arrive(barrier(POSTED_BARRIERS, slot));
    }
    ptx::sync_warp();
  }
}

// Takes the tiles from the queue. The producer's warp and every consumer warp take each one.
class Scheduler {
  u32 count = 0;

 public:
  DEVICE bool next(const Arguments& args, Work& work) {
    const u32 slot = count % WORK_SLOTS;
    ptx::wait(barrier(POSTED_BARRIERS, slot), count / WORK_SLOTS % 2);
    const Slot tile = ptx::load_shared<Slot>(shared(WORK_QUEUE + slot * sizeof(Slot)));
    if (tile.group < 0) return false;
    ptx::sync_warp();
    if (lane() == 0) ptx::arrive(barrier(TAKEN_BARRIERS, slot));
    ++count;
    work = {tile.group, tile.row, tile.column, 0, args.k_blocks, tile.end};
    return true;
  }
};
