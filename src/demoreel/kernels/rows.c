// Copying rows into a batch, from files and from memory.

#define _GNU_SOURCE
#include "kernels.h"

#ifndef _WIN32
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <sys/uio.h>
#endif

// Gives the number of bytes read, or -1. On Linux it gives up where it would have to wait for the disk.
static i64 read_if_cached(int descriptor, uint8_t *to, i64 size, i64 offset) {
#if defined(__linux__)
    enum { NO_WAIT = 8, GET_SEALS = 1034 };  // RWF_NOWAIT and F_GET_SEALS, which older C libraries lack
    const struct iovec buffer = {to, size};
    const i64 done = syscall(SYS_preadv2, (long)descriptor, &buffer, 1L, offset, 0L, (long)NO_WAIT);
    // Files in memory, as in /dev/shm, refuse to promise that a read will not wait, though none does. Only such files
    // have seals.
    if (done < 0 && errno == EOPNOTSUPP && fcntl(descriptor, GET_SEALS) >= 0)
        return pread(descriptor, to, size, offset);
    return done;
#elif defined(_WIN32)
    return -1;  // Python's descriptors belong to its own C library
#else
    return pread(descriptor, to, size, offset);
#endif
}

// The bytes at `offset` in a file, which fill the output from `start` to `stop`.
typedef struct {
    i64 descriptor, offset, start, stop;
} Stretch;

// Reads each stretch that is in the page cache, and marks it as done. Returns how many are not done, or -1 and reads
// nothing if one lies outside `out`.
EXPORT i64 read_cached(const Stretch *stretches, i64 count, uint8_t *out, i64 out_size, bool *is_done) {
    for (const Stretch *one = stretches; one < stretches + count; one++)
        if (one->start < 0 || one->stop < one->start || one->stop > out_size) return -1;
    i64 left = 0;
    for (i64 number = 0; number < count; number++) {
        const Stretch one = stretches[number];
        const i64 size = one.stop - one.start;
        const bool is_valid = one.offset >= 0;  // Linux would take -1 to mean the current position
        is_done[number] = is_valid && read_if_cached((int)one.descriptor, out + one.start, size, one.offset) == size;
        left += !is_done[number];
    }
    return left;
}

// Copies each row as pieces of a constant size, which need no call to `memcpy`. The last overlaps the one before.
INLINE bool take_in_pieces(i64 piece, const uint8_t *values, i64 total, i64 row_bytes, const i64 *rows, i64 count,
                           uint8_t *restrict out) {
    for (const i64 *row = rows; row < rows + count; row++, out += row_bytes) {
        if ((uint64_t)*row >= (uint64_t)total) return false;
        const uint8_t *from = values + *row * row_bytes;
        memcpy(out, from, piece);
        if (piece == 32)
            for (i64 at = piece; at < row_bytes - piece; at += piece) memcpy(out + at, from + at, piece);
        memcpy(out + row_bytes - piece, from + row_bytes - piece, piece);
    }
    return true;
}

// Does `out[i] = values[rows[i]]`, for rows of 4 bytes or more. Returns false at a row that is not one of the `total`.
EXPORT bool take_rows(const uint8_t *values, i64 total, i64 row_bytes, const i64 *rows, i64 count, uint8_t *out) {
    if (row_bytes >= 32) return take_in_pieces(32, values, total, row_bytes, rows, count, out);
    if (row_bytes >= 16) return take_in_pieces(16, values, total, row_bytes, rows, count, out);
    if (row_bytes >= 8) return take_in_pieces(8, values, total, row_bytes, rows, count, out);
    return row_bytes >= 4 && take_in_pieces(4, values, total, row_bytes, rows, count, out);
}

// A contiguous array of `rows` rows, each of `width` items.
typedef struct {
    const uint8_t *values;
    i64 rows, width;
} Array;

INLINE bool take_items(i64 item_bytes, const Array *arrays, const i64 *columns, const i64 *which, const i64 *rows,
                       i64 samples, i64 slots, i64 width, uint8_t *restrict out) {
    for (i64 sample = 0; sample < samples; sample++) {
        const Array array = arrays[which[sample]];
        const i64 *own = columns + which[sample] * width;
        for (i64 slot = 0; slot < slots; slot++, rows++) {
            if ((uint64_t)*rows >= (uint64_t)array.rows) return false;
            const uint8_t *from = array.values + *rows * array.width * item_bytes;
            for (i64 column = 0; column < width; column++, out += item_bytes)
                if (own[column] < 0) memset(out, 0, item_bytes);
                else memcpy(out, from + own[column] * item_bytes, item_bytes);
        }
    }
    return true;
}

// Takes each sample's rows from its own array, the one with the number `n = which[s]`:
// `out[s][t][c] = arrays[n][rows[s][t]][columns[n][c]]`, or zero where that column is -1.
// Items have 1, 2, 4 or 8 bytes. Returns false at a row that its array does not have.
EXPORT bool take_from_arrays(const Array *arrays, const i64 *columns, const i64 *which, const i64 *rows, i64 samples,
                             i64 slots, i64 width, i64 item_bytes, uint8_t *out) {
    if (item_bytes == 1) return take_items(1, arrays, columns, which, rows, samples, slots, width, out);
    if (item_bytes == 2) return take_items(2, arrays, columns, which, rows, samples, slots, width, out);
    if (item_bytes == 4) return take_items(4, arrays, columns, which, rows, samples, slots, width, out);
    return item_bytes == 8 && take_items(8, arrays, columns, which, rows, samples, slots, width, out);
}
