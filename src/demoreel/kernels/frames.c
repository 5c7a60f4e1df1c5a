// The work on pixels: crop, resize, flip, colour jitter, conversion to float, and conversion from YUV.
//
// The callers in `demoreel.media` check every shape, stride and box first.
//
// The code uses Clang's vector types, which become AVX2, SSE or NEON. Resizing is done in integers, and the build
// forbids fused multiply-add, so every processor gives the same values.

#include <stdlib.h>

#include "kernels.h"

enum { LANES = 32 };
typedef uint8_t u8x32 __attribute__((ext_vector_type(32)));
typedef uint8_t u8x16 __attribute__((ext_vector_type(16)));
typedef uint16_t u16x16 __attribute__((ext_vector_type(16)));
typedef int16_t i16x16 __attribute__((ext_vector_type(16)));
typedef int32_t i32x16 __attribute__((ext_vector_type(16)));
typedef uint32_t u32x16 __attribute__((ext_vector_type(16)));
typedef uint32_t u32x8 __attribute__((ext_vector_type(8)));
typedef int32_t i32x8 __attribute__((ext_vector_type(8)));
typedef float f32x8 __attribute__((ext_vector_type(8)));
typedef double f64x8 __attribute__((ext_vector_type(8)));

#define CONVERT __builtin_convertvector
#define BITS_AS(type, value) __builtin_bit_cast(type, value)
// These take numbers or vectors of any type.
#define MIN(a, b) __builtin_elementwise_min(a, b)
#define MAX(a, b) __builtin_elementwise_max(a, b)

INLINE i64 rounded_up(i64 count) { return (count + LANES - 1) / LANES * LANES; }

// Loads `count` bytes, at most LANES. The other lanes are zero.
INLINE u8x32 load_some(const uint8_t *from, i64 count) {
    u8x32 bytes = 0;
    memcpy(&bytes, from, count);
    return bytes;
}

INLINE u8x32 load(const uint8_t *from) { return load_some(from, LANES); }
INLINE void store(uint8_t *to, u8x32 bytes) { memcpy(to, &bytes, LANES); }

// A frame while it is worked on: one plane for each channel, small enough to stay in the cache. Rows are padded with
// zeros to a whole number of vectors, and there is room for a whole number of bands of LANES rows.
typedef struct {
    uint8_t *bytes;
    i64 channels, height, width;
    i64 row_stride, plane_stride;
} Planes;

// Pixels with their channels side by side, as they are stored.
typedef struct {
    const uint8_t *bytes;
    i64 height, width, row_stride;
} Box;

// ---------------------------------------------------------------------------------------------------------------------
// Resizing
//
// Each new pixel is a mean under a triangle that widens as the frame shrinks, as in Pillow and torchvision. Blending
// whole rows suits vectors, and blending along a row does not. So a band of LANES new rows is blended, transposed,
// blended again in the same way, and transposed back. That also sorts the channels into planes.

// A 16-bit fraction, written in both halves. In this form a single load fills a vector with it, and the compiler does
// not widen the multiplications that follow.
typedef uint32_t Share;
INLINE Share share_of(uint16_t fraction) { return fraction * 0x10001u; }

// Along one axis, new pixel `i` is a blend of the `count` old pixels from `first[i]` on.
typedef struct {
    i64 count;
    i64 *first;
    Share *weights;  // `count` for each new pixel, which add up to WHOLE
} Taps;

enum { WHOLE = 0xFFFF };
// With more taps than this, the bits that 16-bit sums drop would add up to a visible error.
enum { MOST_QUICK_TAPS = 64 };

INLINE i64 tap_count(i64 old, i64 new) { return MIN(old, MAX((i64)2, (2 * old + new - 1) / new)); }

// To flip the frame, the new pixels take their taps in reverse order.
static void set_taps(Taps *taps, i64 old, i64 new, bool is_flipped) {
    const double step = (double)old / new, reach = MAX(step, 1.0);
    const i64 count = taps->count = tap_count(old, new);
    for (i64 pixel = 0; pixel < new; pixel++) {
        const double centre = (pixel + 0.5) * step - 0.5;
        const i64 place = is_flipped ? new - 1 - pixel : pixel;
        const i64 first = taps->first[place] = MIN(MAX((i64)(centre - reach + 1), (i64)0), old - count);
        double total = 0, so_far = 0;
        for (i64 tap = 0; tap < count; tap++) total += MAX(reach - __builtin_fabs(first + tap - centre), 0.0);
        // Rounding the running sum, and not each weight, keeps the total exact.
        const double scale = WHOLE / total;
        for (i64 tap = 0, given = 0; tap < count; tap++) {
            so_far += MAX(reach - __builtin_fabs(first + tap - centre), 0.0);
            const i64 due = (i64)(so_far * scale + 0.5);
            taps->weights[place * count + tap] = share_of(due - given);
            given = due;
        }
    }
}

// The upper half of each 32-bit product, which is one instruction on x86.
INLINE u16x16 times(u16x16 values, Share share) {
    return CONVERT(CONVERT(values, u32x16) * CONVERT(BITS_AS(u16x16, (u32x8)share), u32x16) >> 16, u16x16);
}

// The weighted mean of `count` runs of `length` bytes that lie `stride` apart. The even and the odd bytes are summed
// apart, each as the upper half of a 16-bit lane, so that no byte has to change lanes.
INLINE u8x32 blend(const uint8_t *from, i64 stride, i64 length, const Share *weights, i64 count) {
    if (count > MOST_QUICK_TAPS) {
        u32x16 even = WHOLE / 2, odd = even;
        for (i64 tap = 0; tap < count; tap++) {
            const u32x16 pairs = CONVERT(BITS_AS(u16x16, load_some(from + tap * stride, length)), u32x16);
            even += (pairs & 0xFF) * (weights[tap] >> 16);
            odd += (pairs >> 8) * (weights[tap] >> 16);
        }
        return BITS_AS(u8x32, CONVERT(even >> 16 | odd >> 16 << 8, u16x16));
    }
    u16x16 even = (uint16_t)(128 + count / 2), odd = even;  // to round, and to make up for what `times` drops
    for (i64 tap = 0; tap < count; tap++) {
        const u16x16 pairs = BITS_AS(u16x16, load_some(from + tap * stride, length));
        even += times(pairs << 8, weights[tap]);
        odd += times(pairs & 0xFF00, weights[tap]);
    }
    return BITS_AS(u8x32, even >> 8 | (odd & 0xFF00));
}

// Blends `count` rows of `length` bytes into one. It reads nothing beyond their ends.
INLINE void blend_rows(const uint8_t *from, i64 stride, i64 length, const Share *restrict weights, i64 count,
                       uint8_t *restrict to) {
    if (length < LANES) return store(to, blend(from, stride, length, weights, count));
    for (i64 at = 0; at < length - LANES; at += LANES) store(to + at, blend(from + at, stride, LANES, weights, count));
    store(to + length - LANES, blend(from + length - LANES, stride, LANES, weights, count));
}

#define ZIP4(i) i, i + 32, i + 1, i + 33, i + 2, i + 34, i + 3, i + 35
#define ZIP8(i) ZIP4(i), ZIP4(i + 4)

// Turns 16 rows of 32 bytes into 32 rows of 16 bytes. Zipping row i with row i + 8, four times over, transposes a
// square of 16, and each half of the vectors holds one such square.
static void transpose(const uint8_t *from, i64 from_stride, uint8_t *to, i64 to_stride) {
    u8x32 rows[16], zipped[16];
    UNROLLED for (int row = 0; row < 16; row++) rows[row] = load(from + row * from_stride);
    UNROLLED for (int round = 0; round < 4; round++) {
        UNROLLED for (int row = 0; row < 8; row++) {
            zipped[2 * row] = __builtin_shufflevector(rows[row], rows[row + 8], ZIP8(0), ZIP8(16));
            zipped[2 * row + 1] = __builtin_shufflevector(rows[row], rows[row + 8], ZIP8(8), ZIP8(24));
        }
        UNROLLED for (int row = 0; row < 16; row++) rows[row] = zipped[row];
    }
    UNROLLED for (int row = 0; row < 16; row++) {
        const u8x16 left = rows[row].lo, right = rows[row].hi;
        memcpy(to + row * to_stride, &left, 16);
        memcpy(to + (row + 16) * to_stride, &right, 16);
    }
}

typedef struct {
    Taps down, across;
    uint8_t *band;         // LANES rows of the old width
    uint8_t *old_columns;  // the same transposed: a vector for each channel of each pixel
    uint8_t *new_columns;  // one channel's vectors at the new width, and then zeros
} Resizer;

// Calls `function` with the number of taps as a constant if it is small, so that the compiler unrolls those loops.
#define WITH_TAP_COUNT(count, function, ...)          \
    switch (count) {                                  \
        case 2: function(2, __VA_ARGS__); break;      \
        case 3: function(3, __VA_ARGS__); break;      \
        case 4: function(4, __VA_ARGS__); break;      \
        case 5: function(5, __VA_ARGS__); break;      \
        case 6: function(6, __VA_ARGS__); break;      \
        case 7: function(7, __VA_ARGS__); break;      \
        default: function(count, __VA_ARGS__); break; \
    }

// Fills the band with `rows` new rows from `top` on, which still have the old width.
INLINE void blend_down(i64 count, Taps taps, Box box, i64 length, i64 top, i64 rows, uint8_t *band) {
    for (i64 row = top; row < top + rows; row++, band += rounded_up(length))
        blend_rows(box.bytes + taps.first[row] * box.row_stride, box.row_stride, length, taps.weights + row * count,
                   count, band);
}

// Makes `width` new columns from the old ones, which lie `stride` apart. A column is one vector.
INLINE void blend_across(i64 count, Taps taps, const uint8_t *from, i64 stride, i64 width, uint8_t *restrict to) {
    for (i64 x = 0; x < width; x++)
        store(to + x * LANES, blend(from + taps.first[x] * stride, stride, LANES, taps.weights + x * count, count));
}

static void resize(Resizer with, Box box, Planes to) {
    const i64 length = box.width * to.channels, band_stride = rounded_up(length);
    for (i64 top = 0; top < to.height; top += LANES) {
        const i64 rows = MIN((i64)LANES, to.height - top);
        WITH_TAP_COUNT(with.down.count, blend_down, with.down, box, length, top, rows, with.band)
        for (i64 at = 0; at < length; at += LANES)
            for (i64 row = 0; row < rows; row += 16)
                transpose(with.band + row * band_stride + at, band_stride, with.old_columns + at * LANES + row, LANES);
        for (i64 channel = 0; channel < to.channels; channel++) {
            WITH_TAP_COUNT(with.across.count, blend_across, with.across, with.old_columns + channel * LANES,
                           to.channels * LANES, to.width, with.new_columns)
            uint8_t *corner = to.bytes + channel * to.plane_stride + top * to.row_stride;
            for (i64 x = 0; x < to.row_stride; x += 16)
                transpose(with.new_columns + x * LANES, LANES, corner + x, to.row_stride);
        }
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Colour jitter, as torchvision's `adjust_*` functions do it

// Turns of the colour wheel, and three factors. They are applied in this order.
typedef struct {
    double hue, brightness, contrast, saturation;
} Jitter;

static const double GREY[3] = {0.299, 0.587, 0.114};

// A turn of the hue, split into whole thirds of the wheel, which only rename the channels, and what is left.
typedef struct {
    int thirds;     // from 0 to 2
    int next;       // 1 or 2: how many channels on the next one lies, in the direction of the turn
    double sixths;  // from 0 to 1
} Turn;

static Turn turn_of(double hue) {
    const int thirds = (int)(hue * 3 + 3.5) - 3;
    const double sixths = hue * 6 - thirds * 2;
    return (Turn){(thirds + 3) % 3, sixths > 0 ? 1 : 2, __builtin_fabs(sixths)};
}

// The same as going through HSV, but with no division or branch. A pixel's highest and lowest values stay. Its channels
// take turns to travel between the two, a whole way in each sixth of the wheel. So a channel rises by what is left of
// the travel once the next channel has fallen to the lowest, and the reverse.
#define TURNED(own, next, high, low, travel) \
    (own + MIN(high - own, travel - MIN(travel, next - low)) - MIN(own - low, travel - MIN(travel, high - next)))

// Brightness, contrast and saturation, folded into one step. What the first two would push out of range is clipped
// beforehand, to `least` and `most`.
typedef struct {
    float least, most, gain, grey_gains[3], offset, white;
} Levels;

// `mean` is the frame's mean grey, with its values clipped to `brightest`.
static Levels levels_of(Jitter by, double mean, double brightest, double white) {
    const double gain = by.brightness * by.contrast, offset = mean * by.brightness * (1 - by.contrast);
    const bool can_overflow = by.contrast > 1 && gain > 0;
    const double to_grey = gain * (1 - by.saturation);
    return (Levels){
        .least = can_overflow ? -offset / gain : 0,
        .most = can_overflow ? MIN(brightest, (white - offset) / gain) : brightest,
        .gain = gain * by.saturation,
        .grey_gains = {GREY[0] * to_grey, GREY[1] * to_grey, GREY[2] * to_grey},
        .offset = offset,
        .white = white,
    };
}

INLINE double brightest_of(Jitter by, double white) { return by.brightness > 1 ? white / by.brightness : white; }
INLINE bool changes_levels(Jitter by) { return by.brightness != 1 || by.contrast != 1 || by.saturation != 1; }

// Changes 8 pixels of 1 or 3 colours in place. The results are still to be clipped.
INLINE void change_levels(f32x8 *values, int colours, Levels levels) {
    f32x8 added = levels.offset;
    UNROLLED for (int colour = 0; colour < colours; colour++) {
        values[colour] = MIN(MAX(values[colour], (f32x8)levels.least), (f32x8)levels.most);
        if (colours == 3) added += values[colour] * levels.grey_gains[colour];
    }
    UNROLLED for (int colour = 0; colour < colours; colour++) values[colour] = values[colour] * levels.gain + added;
}

// Turns the hue of three planes of `count` bytes in place.
static void turn_bytes(uint8_t *planes, i64 plane_stride, i64 count, Turn turn) {
    const Share share = share_of(MIN(turn.sixths * 0x10000 + 0.5, (double)WHOLE));
    // In the order of the turn, so that each channel's next is the one after it.
    uint8_t *from[3], *to[3];
    for (int place = 0; place < 3; place++) {
        from[place] = planes + place * turn.next % 3 * plane_stride;
        to[place] = planes + (place * turn.next + turn.thirds) % 3 * plane_stride;
    }
    for (i64 at = 0; at < count; at += LANES) {
        const u8x32 a = load(from[0] + at), b = load(from[1] + at), c = load(from[2] + at);
        const u8x32 high = MAX(a, MAX(b, c)), low = MIN(a, MIN(b, c));
        const u16x16 spans = BITS_AS(u16x16, high - low);
        const u16x16 even = times(spans << 8, share) + 128, odd = times(spans & 0xFF00, share) + 128;
        const u8x32 travel = BITS_AS(u8x32, even >> 8 | (odd & 0xFF00));
        store(to[0] + at, TURNED(a, b, high, low, travel));
        store(to[1] + at, TURNED(b, c, high, low, travel));
        store(to[2] + at, TURNED(c, a, high, low, travel));
    }
}

// The sum of `count` bytes, each clipped to `most`. It is exact, so that it does not depend on their order.
static double clipped_sum(const uint8_t *plane, i64 count, double most) {
    enum { AT_ONCE = 128 * LANES };  // so many cannot overflow the 16-bit sums
    const uint8_t whole = (uint8_t)most;
    i64 sum = 0, beyond = 0;
    for (i64 start = 0; start < count; start += AT_ONCE) {
        u16x16 sums = 0;
        u8x32 counts = 0;
        for (i64 at = start; at < MIN(start + AT_ONCE, count); at += LANES) {
            const u8x32 bytes = load(plane + at), kept = MIN(bytes, (u8x32)whole);
            sums += (BITS_AS(u16x16, kept) & 0xFF) + (BITS_AS(u16x16, kept) >> 8);
            counts += MIN(bytes - kept, (u8x32)1);
        }
        sum += __builtin_reduce_add(CONVERT(sums, u32x16));
        beyond += __builtin_reduce_add(CONVERT(counts.lo, u16x16) + CONVERT(counts.hi, u16x16));
    }
    return sum + beyond * (most - whole);
}

// Each 32-bit lane holds four pixels, which are taken out and put back by shifts.
INLINE void change_byte_levels(uint8_t *planes, i64 plane_stride, i64 count, int colours, Levels levels) {
    levels.offset += 0.5f;  // to round
    const i32x8 white = (int32_t)(levels.white + 0.5f);
    for (i64 at = 0; at < count; at += LANES) {
        u32x8 before[3], after[3] = {0};
        UNROLLED for (int colour = 0; colour < colours; colour++)
            before[colour] = BITS_AS(u32x8, load(planes + colour * plane_stride + at));
        UNROLLED for (int shift = 0; shift < 32; shift += 8) {
            f32x8 values[3];
            UNROLLED for (int colour = 0; colour < colours; colour++)
                values[colour] = CONVERT(BITS_AS(i32x8, before[colour] >> shift & 0xFF), f32x8);
            change_levels(values, colours, levels);
            UNROLLED for (int colour = 0; colour < colours; colour++)
                after[colour] |= BITS_AS(u32x8, MIN(MAX(CONVERT(values[colour], i32x8), (i32x8)0), white)) << shift;
        }
        UNROLLED for (int colour = 0; colour < colours; colour++)
            store(planes + colour * plane_stride + at, BITS_AS(u8x32, after[colour]));
    }
}

// Frames of one or two channels are grey. A last channel of alpha or depth is left alone.
static void jitter_bytes(Planes frame, Jitter by, double white) {
    const int colours = frame.channels >= 3 ? 3 : 1;
    const i64 count = frame.height * frame.row_stride;  // the padding is black, so it adds nothing to the mean
    if (colours == 1) by.hue = 0, by.saturation = 1;
    if (by.hue != 0) turn_bytes(frame.bytes, frame.plane_stride, count, turn_of(by.hue));
    if (!changes_levels(by)) return;
    const double brightest = brightest_of(by, white);
    double sum = 0;
    for (int colour = 0; colour < colours && by.contrast != 1; colour++) {
        const uint8_t *plane = frame.bytes + colour * frame.plane_stride;
        sum += (colours == 3 ? GREY[colour] : 1) * clipped_sum(plane, count, brightest);
    }
    const Levels levels = levels_of(by, sum / (frame.height * frame.width), brightest, white);
    if (colours == 3) change_byte_levels(frame.bytes, frame.plane_stride, count, 3, levels);
    else change_byte_levels(frame.bytes, frame.plane_stride, count, 1, levels);
}

INLINE f32x8 load_floats(const float *from) { return BITS_AS(f32x8, load((const uint8_t *)from)); }
INLINE void store_floats(float *to, f32x8 values) { store((uint8_t *)to, BITS_AS(u8x32, values)); }

static void turn_floats(float *planes, i64 count, Turn turn) {
    float *from[3], *to[3];
    for (int place = 0; place < 3; place++) {
        from[place] = planes + place * turn.next % 3 * count;
        to[place] = planes + (place * turn.next + turn.thirds) % 3 * count;
    }
    for (i64 at = 0; at < count; at += 8) {
        const f32x8 a = load_floats(from[0] + at), b = load_floats(from[1] + at), c = load_floats(from[2] + at);
        const f32x8 high = MAX(a, MAX(b, c)), low = MIN(a, MIN(b, c)), travel = (high - low) * (float)turn.sixths;
        store_floats(to[0] + at, TURNED(a, b, high, low, travel));
        store_floats(to[1] + at, TURNED(b, c, high, low, travel));
        store_floats(to[2] + at, TURNED(c, a, high, low, travel));
    }
}

INLINE f32x8 clipped(f32x8 values, float most) { return MIN(MAX(values, (f32x8)0), (f32x8)most); }

// The sum is kept in doubles, or that of a large frame would drift.
static double clipped_float_sum(const float *plane, i64 count, float most) {
    f64x8 sums = 0;
    for (i64 at = 0; at < count; at += 8) sums += CONVERT(clipped(load_floats(plane + at), most), f64x8);
    return sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7];
}

INLINE void change_float_levels(float *planes, i64 count, int colours, Levels levels) {
    for (i64 at = 0; at < count; at += 8) {
        f32x8 old[3], values[3];
        UNROLLED for (int colour = 0; colour < colours; colour++)
            values[colour] = old[colour] = load_floats(planes + colour * count + at);
        change_levels(values, colours, levels);
        UNROLLED for (int colour = 0; colour < colours; colour++) {
            const i32x8 is_number = old[colour] == old[colour];
            store_floats(planes + colour * count + at, is_number ? clipped(values[colour], levels.white) : old[colour]);
        }
    }
}

// Jitters a frame of any other dtype, given as 1 or 3 planes of `count` floats. Those are its `pixels`, and then zeros
// up to a multiple of 8. NaN stays NaN, and counts as black in the mean.
EXPORT void jitter_floats(float *planes, i64 colours, i64 count, i64 pixels, const Jitter *jitter, double white) {
    Jitter by = *jitter;
    if (colours == 1) by.hue = 0, by.saturation = 1;
    if (by.hue != 0) turn_floats(planes, count, turn_of(by.hue));
    if (!changes_levels(by)) return;
    const double brightest = brightest_of(by, white);
    double sum = 0;
    for (int colour = 0; colour < colours && by.contrast != 1; colour++)
        sum += (colours == 3 ? GREY[colour] : 1) * clipped_float_sum(planes + colour * count, count, brightest);
    const Levels levels = levels_of(by, sum / pixels, brightest, white);
    if (colours == 3) change_float_levels(planes, count, 3, levels);
    else change_float_levels(planes, count, 1, levels);
}

// ---------------------------------------------------------------------------------------------------------------------
// Into planes and out of them. The compiler vectorizes these loops where it knows the number of channels.
// Six are a stereo pair, or two stacked frames.

#define WITH_CHANNELS(channels, function, ...)           \
    switch (channels) {                                  \
        case 1: function(1, __VA_ARGS__); break;         \
        case 2: function(2, __VA_ARGS__); break;         \
        case 3: function(3, __VA_ARGS__); break;         \
        case 4: function(4, __VA_ARGS__); break;         \
        case 6: function(6, __VA_ARGS__); break;         \
        default: function(channels, __VA_ARGS__); break; \
    }

INLINE void split_row(i64 channels, const uint8_t *restrict from, i64 width, uint8_t *restrict to, i64 plane_stride) {
    VECTORIZED for (i64 x = 0; x < width; x++)
        for (i64 channel = 0; channel < channels; channel++)
            to[channel * plane_stride + x] = from[x * channels + channel];
}

INLINE void join_row(i64 channels, const uint8_t *restrict from, i64 plane_stride, i64 width, uint8_t *restrict to) {
    VECTORIZED for (i64 x = 0; x < width; x++)
        for (i64 channel = 0; channel < channels; channel++)
            to[x * channels + channel] = from[channel * plane_stride + x];
}

static void split(Box box, Planes to) {
    for (i64 y = 0; y < to.height; y++) {
        uint8_t *row = to.bytes + y * to.row_stride;
        for (i64 channel = 0; channel < to.channels; channel++)
            store(row + channel * to.plane_stride + to.row_stride - LANES, 0);  // the padding
        WITH_CHANNELS(to.channels, split_row, box.bytes + y * box.row_stride, to.width, row, to.plane_stride)
    }
}

// Turns a contiguous frame of so many pixels into one plane for each channel.
EXPORT void split_channels(const uint8_t *frame, i64 pixels, i64 channels, uint8_t *out) {
    WITH_CHANNELS(channels, split_row, frame, pixels, out, pixels)
}

static void write_bytes(Planes from, uint8_t *out, i64 row_stride) {
    for (i64 y = 0; y < from.height; y++)
        WITH_CHANNELS(from.channels, join_row, from.bytes + y * from.row_stride, from.plane_stride, from.width,
                      out + y * row_stride)
}

static void write_floats(Planes from, const float *to_float, uint8_t *out, i64 plane_stride, i64 row_stride) {
    for (i64 channel = 0; channel < from.channels; channel++) {
        const float scale = to_float[channel], bias = to_float[from.channels + channel];
        for (i64 y = 0; y < from.height; y++) {
            const uint8_t *restrict row = from.bytes + channel * from.plane_stride + y * from.row_stride;
            float *restrict to = (float *)(out + channel * plane_stride + y * row_stride);
            for (i64 x = 0; x < from.width; x++) to[x] = row[x] * scale + bias;
        }
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// A whole job of frames

// What differs from sample to sample. Python passes an array of doubles, with a row for each.
typedef struct {
    double top, left, height, width;
    double flips_rows, flips_columns;
    Jitter jitter;
} Change;

// What all frames share. Strides are in bytes.
typedef struct {
    i64 samples, frames_each;
    i64 height, width, channels, frame_stride, row_stride;
    i64 new_height, new_width, out_frame_stride, out_row_stride, out_plane_stride;
} Job;

// Points the planes and the resizer into one new block of memory, with room for any box. The caller frees it.
static void *allocate(const Job *job, Planes *planes, Resizer *resizer) {
    const i64 height = job->new_height, width = job->new_width, row_stride = rounded_up(width);
    // The extra vectors keep the planes from lying whole pages apart, where they would compete for the same cache sets.
    const i64 plane_stride = rounded_up(height) * row_stride + 10 * LANES;
    const i64 band_bytes = LANES * rounded_up(job->width * job->channels), columns_bytes = LANES * row_stride;
    const i64 weights_down = height * tap_count(job->height, height);
    const i64 weights_across = width * tap_count(job->width, width);
    uint8_t *memory = malloc(LANES + job->channels * plane_stride + 2 * band_bytes + columns_bytes +
                             (height + width) * sizeof(i64) + (weights_down + weights_across) * sizeof(Share));
    if (!memory) return NULL;
    *planes = (Planes){__builtin_align_up(memory, LANES), job->channels, height, width, row_stride, plane_stride};
    resizer->band = planes->bytes + job->channels * plane_stride;
    resizer->old_columns = resizer->band + band_bytes;
    resizer->new_columns = memset(resizer->old_columns + band_bytes, 0, columns_bytes);
    resizer->down.first = (i64 *)(resizer->new_columns + columns_bytes);
    resizer->across.first = resizer->down.first + height;
    resizer->down.weights = (Share *)(resizer->across.first + width);
    resizer->across.weights = resizer->down.weights + weights_down;
    return memory;
}

// Cuts a box out of each uint8 frame, resizes, flips and jitters it, and writes it to `out`: as bytes, or as planes of
// floats if `to_float` gives a scale for each channel and then a bias for each. The frames are taken in turn, or else
// by their numbers in `which`. Returns false if there is not enough memory.
EXPORT bool edit_frames(const Job *job, const uint8_t *frames, const i64 *which, const Change *changes, double white,
                        const float *to_float, uint8_t *out) {
    Planes planes;
    Resizer resizer;
    void *memory = allocate(job, &planes, &resizer);
    if (!memory) return false;
    for (i64 sample = 0; sample < job->samples; sample++) {
        const Change change = changes[sample];
        Box box = {NULL, (i64)change.height, (i64)change.width, job->row_stride};
        const i64 corner = (i64)change.top * job->row_stride + (i64)change.left * job->channels;
        const bool moves_pixels =
            box.height != planes.height || box.width != planes.width || change.flips_rows || change.flips_columns;
        if (moves_pixels) {
            set_taps(&resizer.down, box.height, planes.height, change.flips_rows);
            set_taps(&resizer.across, box.width, planes.width, change.flips_columns);
        }
        for (i64 slot = sample * job->frames_each; slot < (sample + 1) * job->frames_each; slot++) {
            box.bytes = frames + (which ? which[slot] : slot) * job->frame_stride + corner;
            if (moves_pixels) resize(resizer, box, planes);
            else split(box, planes);
            jitter_bytes(planes, change.jitter, white);
            uint8_t *to = out + slot * job->out_frame_stride;
            if (to_float) write_floats(planes, to_float, to, job->out_plane_stride, job->out_row_stride);
            else write_bytes(planes, to, job->out_row_stride);
        }
    }
    free(memory);
    return true;
}

// ---------------------------------------------------------------------------------------------------------------------
// From YUV 4:2:0 to RGB
//
// This gives the very values of FFmpeg's converter on x86, and so those of LeRobot and OpenCV there: each chroma sample
// colours its own 2x2 pixels, and each product is rounded down.

// The planes, the box to convert, and the colour matrix.
typedef struct {
    const uint8_t *y, *u, *v;
    i64 y_stride, u_stride, v_stride;
    i64 top, left, bottom, right;  // all even
    i64 out_stride;
    i64 black, y_gain, v_to_red, u_to_green, v_to_green, u_to_blue;  // the gains have 13 bits after the point
} Conversion;

// Multiplies by a gain, and rounds down.
INLINE i16x16 scaled(i16x16 values, int16_t gain) {
    return CONVERT(CONVERT(values * 8, i32x16) * CONVERT(BITS_AS(i16x16, (u32x8)share_of(gain)), i32x16) >> 16, i16x16);
}

// Clips the even and the odd pixels to bytes, and puts them side by side again.
INLINE u8x32 clipped_pairs(i16x16 even, i16x16 odd) {
    even = MIN(MAX(even, (i16x16)0), (i16x16)255), odd = MIN(MAX(odd, (i16x16)0), (i16x16)255);
    return BITS_AS(u8x32, BITS_AS(u16x16, even) | BITS_AS(u16x16, odd) << 8);
}

enum { STRIP = 32 * LANES };  // how many pixels of a row are converted before their channels are joined

// Converts `count` pixels, at most LANES, of row `y` and the next, from column `x` on.
INLINE void convert_pixels(const Conversion *from, i64 y, i64 x, i64 count, uint8_t (*to)[3][STRIP], i64 at) {
    const i16x16 u = CONVERT(load_some(from->u + y / 2 * from->u_stride + x / 2, count / 2).lo, i16x16) - 128;
    const i16x16 v = CONVERT(load_some(from->v + y / 2 * from->v_stride + x / 2, count / 2).lo, i16x16) - 128;
    const i16x16 green = scaled(u, from->u_to_green) + scaled(v, from->v_to_green);
    const i16x16 tints[3] = {scaled(v, from->v_to_red), green, scaled(u, from->u_to_blue)};
    UNROLLED for (int row = 0; row < 2; row++) {
        const u16x16 pairs = BITS_AS(u16x16, load_some(from->y + (y + row) * from->y_stride + x, count));
        const i16x16 even = scaled(BITS_AS(i16x16, pairs & 0xFF) - (int16_t)from->black, from->y_gain);
        const i16x16 odd = scaled(BITS_AS(i16x16, pairs >> 8) - (int16_t)from->black, from->y_gain);
        UNROLLED for (int colour = 0; colour < 3; colour++)
            store(to[row][colour] + at, clipped_pairs(even + tints[colour], odd + tints[colour]));
    }
}

// Converts the pixels of a box, and writes them to the same place in the frame `out`.
EXPORT void yuv_to_rgb(const Conversion *conversion, uint8_t *out) {
    const Conversion from = *conversion;
    uint8_t rows[2][3][STRIP];
    for (i64 y = from.top; y < from.bottom; y += 2) {
        for (i64 x = from.left; x < from.right; x += STRIP) {
            const i64 count = MIN((i64)STRIP, from.right - x);
            if (count < LANES) convert_pixels(&from, y, x, count, rows, 0);
            for (i64 next = 0; next < count && count >= LANES; next += LANES) {
                const i64 at = MIN(next, count - LANES);  // the last vector overlaps the one before
                convert_pixels(&from, y, x + at, LANES, rows, at);
            }
            for (int row = 0; row < 2; row++)
                join_row(3, rows[row][0], STRIP, count, out + (y + row) * from.out_stride + x * 3);
        }
    }
}
