/* All that `keel diagnose`, `keel parse` and `keel trace` read: logs, events, metrics, records and archives.
 * An input of one part is a file. Several become the members of a tar archive, where one whose name ends in
 * '*' is repeated into a flood. */
#include <stdlib.h>
#include <unistd.h>

#include "diagnose/reader.h"
#include "diagnose/trace.h"
#include "diagnose/view.h"
#include "harness/diagnosing.h"

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
__typeof__(keel_rules_add_builtin) __wrap_keel_rules_add_builtin;
__typeof__(keel_rules_free) __wrap_keel_rules_free;
__typeof__(keel_search_create) __wrap_keel_search_create, __real_keel_search_create;
__typeof__(keel_search_destroy) __wrap_keel_search_destroy;

int __wrap_keel_rules_add_builtin(struct keel_rules *rules, struct keel_error *err)
{
    (void)err;
    *rules = *builtin_rules();
    return KEEL_OK;
}

void __wrap_keel_rules_free(struct keel_rules *rules)
{
    (void)rules;
}

int __wrap_keel_search_create(const struct keel_patterns *patterns, struct keel_span sample,
                              struct keel_search **search_out, struct keel_error *err)
{
    static struct keel_search *search;
    (void)patterns, (void)sample;
    if (!search)
        CHECK(__real_keel_search_create(&builtin_rules()->patterns, (struct keel_span){"", 0}, &search,
                                        err) == KEEL_OK);
    *search_out = search;
    return KEEL_OK;
}

void __wrap_keel_search_destroy(struct keel_search *search)
{
    (void)search;
}
/* NOLINTEND(bugprone-reserved-identifier) */

enum { TAR_BLOCK = 512, TAR_NAME = 100, TAR_SIZE = 124, TAR_SUM = 148, TAR_TYPE = 156, TAR_MAGIC = 257 };
enum { SHORTEST_FLOOD_PART = 100 }; /* with less, a flood has too many lines to be read in good time */

static void add_member(FILE *tar, const struct part *part)
{
    static const char zeros[TAR_BLOCK];
    size_t length = strlen(part->name);
    bool floods = length > 0 && part->name[length - 1] == '*' && part->size >= SHORTEST_FLOOD_PART;
    size_t copies = floods ? 3 * KEEL_BLOCK / 2 / part->size : 1, size = copies * part->size;
    char header[TAR_BLOCK] = {[TAR_TYPE] = '0'};
    unsigned sum = 0;
    snprintf(header, TAR_NAME, "%.*s", (int)(length - floods), part->name);
    sprintf(header + TAR_SIZE, "%011o", (unsigned)size);
    strcpy(header + TAR_MAGIC, "ustar  "); /* NOLINT(clang-analyzer-security.insecureAPI.strcpy) */
    memset(header + TAR_SUM, ' ', TAR_TYPE - TAR_SUM);
    for (size_t i = 0; i < sizeof header; i++)
        sum += (unsigned char)header[i];
    sprintf(header + TAR_SUM, "%06o", sum);
    fwrite(header, 1, sizeof header, tar);
    while (copies-- > 0)
        fwrite(part->text, 1, part->size, tar);
    fwrite(zeros, 1, -size % TAR_BLOCK, tar);
}

static struct memory_file file_of(const struct input *input)
{
    if (input->count == 1)
        return memory_file_of(input->parts->text, input->parts->size);
    struct memory_file file = memory_file_of("", 0);
    FILE *tar = fopen(file.path, "we");
    CHECK(tar);
    for (size_t i = 1; i < input->count; i++)
        add_member(tar, &input->parts[i]);
    CHECK(fclose(tar) == 0);
    return file;
}

/* What `keel parse` leaves stands for the logs. */
static void check_digest(struct keel_inquiry inquiry, const json_t *diagnosis)
{
    json_t *second;
    struct memory_file digest = memory_file_of("", 0);
    FILE *out = fopen(digest.path, "we");
    CHECK(out && keel_parse(&inquiry, NULL, out, stderr, NULL) == KEEL_OK && fclose(out) == 0);
    inquiry.paths = (char *[]){digest.path};
    CHECK(keel_diagnose(&inquiry, &second, NULL) == KEEL_OK);
    CHECK(strcmp(keel_text_at(diagnosis, "class"), keel_text_at(second, "class")) == 0);
    CHECK(json_equal(json_object_get(diagnosis, "root_ranks"), json_object_get(second, "root_ranks")));
    json_decref(second);
    close(digest.fd);
}

static void check_trace(char *path)
{
    struct keel_trace *trace;
    char *text;
    size_t size;
    if (keel_trace_read(&path, 1, &trace, NULL) != KEEL_OK)
        return;
    FILE *out = open_memstream(&text, &size);
    CHECK(out);
    keel_trace_write(trace, out);
    CHECK(fclose(out) == 0);
    json_t *written = json_loadb(text, size, 0, NULL);
    CHECK(json_is_array(json_object_get(written, "traceEvents")));
    json_decref(written);
    free(text);
    keel_trace_free(trace);
}

bool fuzz(struct input *input)
{
    struct memory_file file = file_of(input);
    struct keel_inquiry inquiry = {.paths = (char *[]){file.path}, .path_count = 1, .threads = 1};
    json_t *diagnosis = checked_diagnosis(inquiry);
    bool taken = diagnosis;
    /* One input in four is enough, and leaves the time to the others. */
    if (taken && input->parts[input->count - 1].size % 4 == 0)
        check_digest(inquiry, diagnosis);
    if (input->count == 1)
        check_trace(file.path);
    json_decref(diagnosis);
    close(file.fd);
    return taken;
}
