{% include "measure/elements.cuh" %}

{% include "measure/random.cuh" %}

// A packed weight, and what to fill it with. Its sizes count bytes.
struct Packing {
  unsigned char* address;
  Index line_bytes, batch_stride, code_bytes, record_bytes, global_start;
  Index bits, group_size, default_zero_point, has_zero_points, has_global_scale;
  Type scale_type;
  double usual_scale;  // 0 asks for weights that are integers
  float values[256];   // by code
};

struct Group {
  double scale, global_scale;
  Index zero_point;
};

// A global scale is a power of two, so that the twin can hold its products.
__device__ inline Group draw_group(const Packing& packing, Word64 origin, Index row, Index group) {
  const Word64 of_row = random_word(origin, row), random = random_word(of_row, group);
  const Type& type = packing.scale_type;
  const double spread = type.fraction_bits ? 1 + (random >> 40) * 0x1p-24 : 1 + random % 2;
  const double scale = packing.usual_scale ? packing.usual_scale * spread : 1 + random % 2;
  const Index offset = packing.has_zero_points ? Index(random >> 8 & 3) - 2 : 0;
  return {type.fraction_bits ? type.round(scale) : scale, packing.has_global_scale && of_row % 2 ? 2.0 : 1.0,
          packing.default_zero_point + offset};
}

__device__ inline void write_bytes(unsigned char* target, Word64 bits, Index count) {
  for (Index i = 0; i < count; ++i) target[i] = bits >> 8 * i & 255;
}

// Rounds each element of the twin to the nearest weight that its group can hold. It writes that weight back as a
// kernel must decode it, and its code to the packed weight. A thread takes the weights that share a byte.
extern "C" __global__ void quantize(ElementView twin, Extent extent, Packing packing, Index seed) {
  const Word64 origin = scramble(seed);
  const Index per_byte = 8 / packing.bits, strips = (extent.lines + 15) / 16;
  for (Index i = first_index(); i < extent.batch * strips * packing.code_bytes; i += index_step()) {
    const Index byte = i % packing.code_bytes, strip = i / packing.code_bytes % strips;
    const Index batch = i / packing.code_bytes / strips, lane = byte / 16 % 32;
    unsigned char* const line = packing.address + batch * packing.batch_stride + strip * packing.line_bytes;
    unsigned codes = 0;
    for (Index slot = 0; slot < per_byte; ++slot) {
      const Index pair = ((byte / 512 * 4 + byte / 4 % 4) * 2 + byte % 2) * per_byte + slot;
      const Index row = strip * 16 + lane / 4 + pair % 2 * 8, k = pair / 2 * 8 + lane % 4 * 2 + byte / 2 % 2;
      const Group group = draw_group(packing, origin, batch * strips * 16 + row, k / packing.group_size);
      const Index place = lane / 4 * 2 + pair % 2, size = packing.scale_type.size;
      if (k < extent.length && k % packing.group_size == 0) {
        unsigned char* const record = line + packing.code_bytes + k / packing.group_size * packing.record_bytes;
        write_bytes(record + place * size, packing.scale_type.encode(group.scale), size);
        if (packing.has_zero_points) record[16 * size + place] = group.zero_point;
      }
      if (k == 0 && packing.has_global_scale)
        write_bytes(line + packing.global_start + place * 4, __float_as_uint(group.global_scale), 4);
      if (row >= extent.lines || k >= extent.length) continue;

      const Index offset = twin.offset(batch, row, k);
      const float scale = twin.type.round(group.scale), wanted = twin.type.decode(twin.bits(offset)) / scale;
      int best = 0;
      float least = infinity();
      for (int code = 0; code < 1 << packing.bits; ++code) {
        const float value = packing.values[code] - group.zero_point, distance = fabsf(value - wanted);
        if (distance < least && (packing.usual_scale || value * scale == rintf(value * scale))) best = code, least = distance;
      }
      const double value = twin.type.round(packing.values[best] - group.zero_point);
      twin.set_bits(offset, twin.type.encode(twin.type.round(value * scale) * group.global_scale));
      codes |= best << slot * packing.bits;
    }
    line[byte] = codes;
  }
}
