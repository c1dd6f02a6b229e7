#include "diagnose/stream.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "base/util.h"
#include "diagnose/containers.h"

size_t keel_stream_fail(struct keel_stream *stream, const char *reason)
{
    if (!stream->failure[0])
        snprintf(stream->failure, sizeof stream->failure, "%s", reason);
    return 0;
}

static size_t pull_fully(struct keel_stream *stream, char *to, size_t size)
{
    size_t length = 0;
    while (length < size && !stream->ended) {
        size_t got = stream->pull(stream, to + length, size - length);
        stream->ended = got == 0;
        length += got;
    }
    return length;
}

struct keel_span keel_stream_peek(struct keel_stream *stream)
{
    if (!stream->peeked)
        stream->head_length = pull_fully(stream, stream->head, sizeof stream->head);
    stream->peeked = true;
    return (struct keel_span){stream->head + stream->head_at, stream->head_length - stream->head_at};
}

size_t keel_stream_read(struct keel_stream *stream, char *to, size_t size)
{
    size_t held = KEEL_LESSER(size, stream->head_length - stream->head_at);
    memcpy(to, stream->head + stream->head_at, held);
    stream->head_at += held;
    return held + pull_fully(stream, to + held, size - held);
}

char *keel_stream_slurp(struct keel_stream *stream, size_t limit, size_t *length)
{
    char *text = NULL;
    size_t room = 0;
    for (*length = 0; *length == room && room <= limit;) {
        room = KEEL_LESSER(2 * room + KEEL_STREAM_HEAD, limit + 1);
        text = keel_reallocate(text, room + 1);
        *length += keel_stream_read(stream, text + *length, room - *length);
    }
    if (*length > limit)
        keel_stream_fail(stream, "it is too large for a file of its kind");
    text[*length] = '\0';
    return text;
}

static size_t pull_file(struct keel_stream *stream, char *to, size_t size)
{
    struct keel_file_stream *file = (struct keel_file_stream *)stream;
    ssize_t got;
    do
        got = read(file->fd, to, KEEL_LESSER(size, file->left));
    while (got < 0 && errno == EINTR);
    if (got < 0)
        return keel_stream_fail(stream, strerror(errno));
    file->left -= (uint64_t)got;
    file->given += (uint64_t)got;
    if (file->progress)
        atomic_fetch_add_explicit(file->progress, (uint64_t)got, memory_order_relaxed);
    return (size_t)got;
}

void keel_file_stream_open(struct keel_file_stream *file, int fd, atomic_uint_fast64_t *progress)
{
    *file = (struct keel_file_stream){
        .stream.pull = pull_file, .fd = fd, .left = UINT64_MAX, .progress = progress};
}

static void put_utf8(struct keel_utf16_stream *decoder, uint32_t code)
{
    static const unsigned char lead[] = {0, 0xc0, 0xe0, 0xf0};
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    decoder->decoded[decoder->length++] = (char)(lead[more] | code >> 6 * more);
    while (more-- > 0)
        decoder->decoded[decoder->length++] = (char)(0x80 | (code >> 6 * more & 0x3f));
}

static bool decode_more(struct keel_utf16_stream *decoder)
{
    unsigned char raw[KEEL_STREAM_HEAD];
    size_t length = keel_stream_read(decoder->from, (char *)raw, sizeof raw);
    decoder->at = decoder->length = 0;
    for (size_t i = 0; i + 1 < length; i += 2) {
        uint32_t unit = decoder->big_endian ? raw[i] << 8 | raw[i + 1] : raw[i + 1] << 8 | raw[i];
        if (unit >= 0xdc00 && unit <= 0xdfff && decoder->high_surrogate)
            put_utf8(decoder, 0x10000 + ((decoder->high_surrogate & 0x3ff) << 10 | (unit & 0x3ff)));
        else if ((unit < 0xd800 || unit > 0xdfff) && unit != 0xfeff)
            put_utf8(decoder, unit);
        decoder->high_surrogate = unit >= 0xd800 && unit < 0xdc00 ? unit : 0;
    }
    return length > 0;
}

static size_t pull_utf16(struct keel_stream *stream, char *to, size_t size)
{
    struct keel_utf16_stream *decoder = (struct keel_utf16_stream *)stream;
    while (decoder->at == decoder->length)
        if (!decode_more(decoder))
            return keel_stream_fail(stream, decoder->from->failure);
    size = KEEL_LESSER(size, decoder->length - decoder->at);
    memcpy(to, decoder->decoded + decoder->at, size);
    decoder->at += size;
    return size;
}

/* Without a mark, UTF-16 shows in the zero half of most characters. */
static bool is_utf16_in_order(struct keel_span head, bool big_endian)
{
    if (keel_read_text(head.at, head.at + head.length, big_endian ? "\xfe\xff" : "\xff\xfe"))
        return true;
    size_t units = KEEL_LESSER(head.length / 2, 128), plain = 0;
    for (size_t i = 0; i < units; i++)
        plain += head.at[2 * i + !big_endian] == 0 && head.at[2 * i + big_endian] >= ' ';
    return units >= 4 && 4 * plain >= 3 * units;
}

bool keel_is_utf16(struct keel_span head)
{
    return is_utf16_in_order(head, false) || is_utf16_in_order(head, true);
}

struct keel_stream *keel_stream_decode(struct keel_stream *from, struct keel_utf16_stream *decoder)
{
    struct keel_span head = keel_stream_peek(from);
    if (keel_read_text(head.at, head.at + head.length, "\xef\xbb\xbf"))
        from->head_at += 3;
    if (!keel_is_utf16(head))
        return from;
    *decoder = (struct keel_utf16_stream){
        .stream.pull = pull_utf16, .from = from, .big_endian = is_utf16_in_order(head, true)};
    return &decoder->stream;
}

/* Drop colour codes and other terminal controls, in place; returns the new end. */
static char *strip_escapes(char *at, char *end)
{
    char *out = at = memchr(at, '\033', (size_t)(end - at));
    if (!at)
        return end;
    while (at < end) {
        if (++at < end && (*at == '[' || *at == '(')) {
            for (at++; at < end && *at >= ' ' && *at < '@';)
                at++;
            at += at < end && *at >= '@';
        }
        char *next = memchr(at, '\033', (size_t)(end - at));
        size_t length = (size_t)((next ? next : end) - at);
        memmove(out, at, length);
        out += length;
        at += length;
    }
    return out;
}

/* Text that was copied from a web page has no-break spaces. Makes them plain; returns the new end. */
static char *plain_spaces(char *at, char *end)
{
    char *out = at = memchr(at, 0xc2, (size_t)(end - at));
    if (!at)
        return end;
    while (at < end) {
        bool no_break = end - at > 1 && at[0] == '\xc2' && at[1] == '\xa0';
        *out++ = (char)(no_break ? ' ' : *at);
        at += 1 + no_break;
        char *next = memchr(at, 0xc2, (size_t)(end - at));
        size_t length = (size_t)((next ? next : end) - at);
        memmove(out, at, length);
        out += length;
        at += length;
    }
    return out;
}

char *keel_make_plain(char *start, char *end)
{
    return plain_spaces(start, strip_escapes(start, end));
}
