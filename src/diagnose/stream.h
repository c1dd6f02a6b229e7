/* Bytes from a file, a pipe, an archive or a decoder, behind one interface. */
#pragma once

#include <stdatomic.h>
#include <sys/types.h>

#include "diagnose/fields.h"

#define KEEL_STREAM_HEAD 4096

struct keel_stream {
    /* Give up to `size` bytes; 0 at the end, and after setting `failure`. */
    size_t (*pull)(struct keel_stream *stream, char *to, size_t size);
    char head[KEEL_STREAM_HEAD];
    size_t head_at, head_length;
    bool peeked, ended;
    char failure[160]; /* why it ended early, or "" */
};

/* The first bytes, which stay to be read. */
struct keel_span keel_stream_peek(struct keel_stream *stream);

/* Gives less than `size` only at the end. */
size_t keel_stream_read(struct keel_stream *stream, char *to, size_t size);

/* The rest, with a NUL after it, for the caller to free. More than `limit` bytes is a failure. */
char *keel_stream_slurp(struct keel_stream *stream, size_t limit, size_t *length);

/* For `pull`: set the failure, unless there is one, and return 0. */
size_t keel_stream_fail(struct keel_stream *stream, const char *reason);

struct keel_file_stream {
    struct keel_stream stream;
    int fd;
    uint64_t left, given;
    atomic_uint_fast64_t *progress; /* counts bytes, if not NULL */
};

/* Read from where fd stands; lower `left` to stop before its end. The descriptor stays the caller's. */
void keel_file_stream_open(struct keel_file_stream *file, int fd, atomic_uint_fast64_t *progress);

struct keel_utf16_stream {
    struct keel_stream stream;
    struct keel_stream *from;
    bool big_endian;
    uint32_t high_surrogate;
    char decoded[3 * KEEL_STREAM_HEAD / 2 + 4];
    size_t at, length;
};

bool keel_is_utf16(struct keel_span head);

/* An unread stream as UTF-8 without a byte order mark: the stream itself, or `decoder` over it. */
struct keel_stream *keel_stream_decode(struct keel_stream *from, struct keel_utf16_stream *decoder);

/* Drop terminal controls and make no-break spaces plain, in place. Returns the new end. */
char *keel_make_plain(char *start, char *end);
