// The K blocks of the last `shared_tiles` tiles, laid end to end, are cut into `shares` even runs.
// The launch keeps these products within 32 bits, and leaves no run empty.
DEVICE u32 share_start(const Arguments& args, u32 share) {
  return share * args.shared_tiles * args.k_blocks / args.shares;
}
DEVICE u32 share_holding(const Arguments& args, u32 block) {
  return ((block + 1) * args.shares - 1) / (u32(args.shared_tiles) * args.k_blocks);
}

// If every tile has the same slices, neighbouring clusters take the same slice of different tiles. Their requests for
// the operands then merge on the way to L2, as those of whole tiles do. The copy loader has no registers to spare for it.
DEVICE u32 share_of(const Arguments& args, u32 turn) {
  const u32 tiles = args.shared_tiles, slices = args.shares / tiles;
  return slices * tiles == args.shares ? turn % tiles * slices + turn / tiles : turn;
}

// The clusters stay resident and take in turn first the whole tiles, then the shares.
class Scheduler {
  u32 turn = cluster_index();
  u32 done = 0;  // blocks of this turn's share that were handed out

 public:
  DEVICE bool next(const Arguments& args, Work& work) {
    const u32 whole_tiles = args.tiles - args.shared_tiles;
    if (turn >= whole_tiles + args.shares) return false;
    if (turn < whole_tiles) {
      work = locate(args, turn);
      turn += cluster_count();
      return true;
    }
    const u32 share = {{ "share_of(args, turn - whole_tiles)" if design.loader == "tma" else "turn - whole_tiles" }};
    const u32 start = share_start(args, share) + done, left = share_start(args, share + 1) - start;
    const u32 tile = start / args.k_blocks;
    work = locate(args, whole_tiles + tile);
    work.shared_tile = tile;
    work.sharer = share;
    work.first_block = start - tile * args.k_blocks;
    work.blocks = smaller(left, args.k_blocks - work.first_block);
    done += work.blocks;
    if (u32(work.blocks) == left) {
      turn += cluster_count();
      done = 0;
    }
    work.is_last = turn >= whole_tiles + args.shares;
    return true;
  }
};
