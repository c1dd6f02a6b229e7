/* What a file is, told by its content. Archives are read as they stream by; nothing is written. */
#include <stdlib.h>

#include "diagnose/libraries.h"
#include "diagnose/reader.h"

enum { DEEPEST = 4, MOST_MEMBERS = 200000, LONGEST_MEMBER_NAME = 512, MOST_EXPANSION = 500 };
#define FREE_EXPANSION (256 * KEEL_MIB)

/* One file on disk, with all that is nested in it. */
struct parcel {
    struct keel_reader *reader;
    const struct keel_file_stream *file;
    uint64_t expanded;
    size_t members;
    bool refused;
};

struct member {
    struct keel_stream stream;
    struct archive *archive;
    struct parcel *parcel;
};

struct feed {
    struct keel_stream *stream;
    char buffer[64 * KEEL_KIB];
};

static void read_content(struct parcel *parcel, struct keel_stream *stream, const char *name, int depth);

static bool has_magic(struct keel_span head, size_t offset, const char *magic)
{
    return head.length > offset && keel_read_text(head.at + offset, head.at + head.length, magic);
}

static bool is_packed(struct keel_span head)
{
    return has_magic(head, 0, "\x1f\x8b") || has_magic(head, 0, "\xfd\x37zXZ") ||
           has_magic(head, 0, "\x28\xb5\x2f\xfd") || has_magic(head, 0, "\x04\x22\x4d\x18") ||
           (has_magic(head, 0, "BZh") && has_magic(head, 4, "1AY&SY")) || has_magic(head, 0, "PK\x03\x04") ||
           (has_magic(head, 257, "ustar") && memchr(head.at, '\0', 257));
}

/* NULs do not count: a log that was truncated while in use starts with a run of them. */
static bool is_binary(struct keel_span head)
{
    size_t controls = 0, others = 0;
    for (size_t i = 0; i < head.length; i++) {
        unsigned char c = (unsigned char)head.at[i];
        controls += c != 0 && c < ' ' && (c < '\a' || c > '\r') && c != '\033';
        others += c != 0;
    }
    return has_magic(head, 0, "\177ELF") || (controls >= 16 && controls * 20 > others);
}

bool keel_is_plain_log(struct keel_span head)
{
    return !is_packed(head) && !keel_is_utf16(head) && !is_binary(head) && !keel_is_metrics(head) &&
           !keel_is_digest(head);
}

static void refuse(struct parcel *parcel, const char *name, const char *reason)
{
    keel_source_problem(keel_sources_add(parcel->reader->out, name), reason);
}

static const char *archive_problem(struct archive *archive)
{
    const char *reason = keel_libraries.archive_error_string(archive);
    return reason ? reason : "the archive is damaged or cut short";
}

static size_t pull_member(struct keel_stream *stream, char *to, size_t size)
{
    struct member *member = (struct member *)stream;
    struct parcel *parcel = member->parcel;
    if (parcel->expanded > FREE_EXPANSION + MOST_EXPANSION * parcel->file->given) {
        parcel->refused = true;
        return keel_stream_fail(stream,
                                "cut short: it expands more than 500 times; unpack it to have it read");
    }
    la_ssize_t got = keel_libraries.archive_read_data(member->archive, to, size);
    if (got < 0)
        return keel_stream_fail(stream, archive_problem(member->archive));
    parcel->expanded += (uint64_t)got;
    return (size_t)got;
}

static la_ssize_t feed_archive(struct archive *archive, void *context, const void **buffer)
{
    struct feed *feed = context;
    (void)archive;
    *buffer = feed->buffer;
    return (la_ssize_t)keel_stream_read(feed->stream, feed->buffer, sizeof feed->buffer);
}

static void read_member(struct parcel *parcel, struct archive *archive, struct archive_entry *entry,
                        const char *name, int depth)
{
    const char *inner = keel_libraries.archive_entry_pathname(entry);
    if (keel_libraries.archive_entry_filetype(entry) == AE_IFDIR)
        return;
    if (!inner && !(inner = keel_libraries.archive_entry_pathname_utf8(entry)))
        inner = "unnamed";
    while (inner[0] == '/' || (inner[0] == '.' && inner[1] == '/'))
        inner++;
    bool bare = keel_libraries.archive_format(archive) == ARCHIVE_FORMAT_RAW;
    char *path = bare ? keel_format("%s", name) : keel_format("%s/%.*s", name, LONGEST_MEMBER_NAME, inner);
    struct member member = {.stream.pull = pull_member, .archive = archive, .parcel = parcel};
    if (keel_libraries.archive_entry_filetype(entry) != AE_IFREG ||
        keel_libraries.archive_entry_hardlink(entry))
        refuse(parcel, path, "a link or a special file");
    else
        read_content(parcel, &member.stream, path, depth + 1);
    /* Passing over a member costs as much as reading it, so that too counts as expansion. */
    while (!bare && keel_stream_read(&member.stream, parcel->reader->block, KEEL_BLOCK) > 0)
        continue;
    if (parcel->refused && !bare)
        refuse(parcel, name, "the rest of the archive is past the limit on expansion");
    free(path);
}

/* Only the filters that libarchive has built in: for others it would start a program. */
static struct archive *new_archive(void)
{
    struct archive *archive = keel_libraries.archive_read_new();
    if (!archive)
        return NULL;
    keel_libraries.archive_read_support_filter_gzip(archive);
    keel_libraries.archive_read_support_filter_bzip2(archive);
    keel_libraries.archive_read_support_filter_xz(archive);
    keel_libraries.archive_read_support_filter_zstd(archive);
    keel_libraries.archive_read_support_filter_lz4(archive);
    keel_libraries.archive_read_support_format_tar(archive);
    keel_libraries.archive_read_support_format_zip_streamable(archive);
    keel_libraries.archive_read_support_format_raw(archive);
    keel_libraries.archive_read_support_format_empty(archive);
    return archive;
}

static void read_archive(struct parcel *parcel, struct keel_stream *stream, const char *name, int depth)
{
    struct archive *archive = new_archive();
    struct archive_entry *entry;
    struct feed *feed = keel_allocate(1, sizeof *feed);
    feed->stream = stream;
    int rc =
        archive ? keel_libraries.archive_read_open(archive, feed, NULL, feed_archive, NULL) : ARCHIVE_FATAL;
    while (rc >= ARCHIVE_WARN && !parcel->refused) {
        if ((rc = keel_libraries.archive_read_next_header(archive, &entry)) == ARCHIVE_EOF ||
            rc == ARCHIVE_RETRY || rc < ARCHIVE_WARN)
            break;
        if ((parcel->refused = ++parcel->members > MOST_MEMBERS))
            refuse(parcel, name, "cut short: it has more than 200000 members");
        else
            read_member(parcel, archive, entry, name, depth);
        if (keel_libraries.archive_format(archive) == ARCHIVE_FORMAT_RAW)
            break;
    }
    if (rc < ARCHIVE_WARN || rc == ARCHIVE_RETRY)
        refuse(parcel, name,
               stream->failure[0] ? stream->failure
               : archive          ? archive_problem(archive)
                                  : "no memory");
    keel_libraries.archive_read_free(archive);
    free(feed);
}

static void read_content(struct parcel *parcel, struct keel_stream *stream, const char *name, int depth)
{
    if (is_packed(keel_stream_peek(stream))) {
        if (depth == DEEPEST)
            refuse(parcel, name, "archives are nested more than 4 deep");
        else
            read_archive(parcel, stream, name, depth);
        return;
    }
    struct keel_utf16_stream decoder;
    stream = keel_stream_decode(stream, &decoder);
    struct keel_span head = keel_stream_peek(stream);
    if (keel_is_digest(head)) {
        keel_read_digest(parcel->reader, stream, name);
        return;
    }
    struct keel_source *source = keel_sources_add(parcel->reader->out, name);
    if (is_binary(head))
        keel_source_problem(source, "not text");
    else if (keel_is_metrics(head))
        keel_read_metrics(parcel->reader, stream, source);
    else
        keel_scan(parcel->reader, stream, source, 0);
    if (stream->failure[0]) { /* an early end matters more than a long line */
        free(source->problem);
        source->problem = NULL;
        keel_source_problem(source, stream->failure);
    }
}

void keel_read_file(struct keel_reader *reader, struct keel_file_stream *file, const char *name)
{
    struct parcel parcel = {.reader = reader, .file = file};
    read_content(&parcel, &file->stream, name, 0);
}
