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
