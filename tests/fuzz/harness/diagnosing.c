#include "harness/diagnosing.h"

#include <errno.h>
#include <stdlib.h>

#include "diagnose/view.h"

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
int __real_keel_rules_add_builtin(struct keel_rules *rules, struct keel_error *err);
int __wrap_pthread_create(void *thread, const void *attributes, void *(*run)(void *), void *context);

int __wrap_pthread_create(void *thread, const void *attributes, void *(*run)(void *), void *context)
{
    (void)thread, (void)attributes, (void)run, (void)context;
    return EAGAIN;
}
/* NOLINTEND(bugprone-reserved-identifier) */

const struct keel_rules *builtin_rules(void)
{
    static struct keel_rules rules;
    if (rules.all.count == 0)
        CHECK(__real_keel_rules_add_builtin(&rules, NULL) == KEEL_OK);
    return &rules;
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static void check_texts(json_t *value)
{
    for (const char *at = json_string_value(value); at && *at; at++)
        CHECK((unsigned char)*at >= ' ' && *at != '\x7f');
    for (size_t i = 0; i < json_array_size(value); i++)
        check_texts(json_array_get(value, i));
    for (void *it = json_object_iter(value); it; it = json_object_iter_next(value, it))
        check_texts(json_object_iter_value(it));
}

static void check_fields(json_t *diagnosis)
{
    const char *class, *summary, *advice, *file, *text;
    json_t *ranks, *hosts, *evidence;
    json_int_t line;
    CHECK(json_unpack(diagnosis, "{ss ss ss so so so}", "class", &class, "summary", &summary, "advice",
                      &advice, "root_ranks", &ranks, "root_hosts", &hosts, "evidence", &evidence) == 0);
    CHECK(keel_name_index(keel_class_names, CLASS_COUNT, class) != KEEL_NONE && *summary);
    for (size_t i = 0; i < json_array_size(ranks); i++)
        CHECK(json_integer_value(json_array_get(ranks, i)) >= 0);
    for (size_t i = 0; i < json_array_size(evidence); i++)
        CHECK(json_unpack(json_array_get(evidence, i), "{ss sI ss}", "file", &file, "line", &line, "text",
                          &text) == 0);
    check_texts(diagnosis);
}

/* Nothing from a log may become a script in the page, or steer a terminal. */
static void check_printing(const json_t *diagnosis)
{
    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    CHECK(out);
    keel_print_page(diagnosis, out);
    CHECK(fflush(out) == 0 && !strstr(text, "<script"));
    keel_print_verdict(diagnosis, (struct keel_screen){.width = 1 + (int)(size % 120)}, out);
    CHECK(fclose(out) == 0 && strlen(text) == size && !strchr(text, '\033'));
    free(text);
}

json_t *checked_diagnosis(struct keel_inquiry inquiry)
{
    json_t *diagnosis;
    struct keel_error err = {0};
    inquiry.threads = 1;
    inquiry.charts = true;
    int rc = keel_diagnose(&inquiry, &diagnosis, &err);
    if (rc != KEEL_OK) {
        CHECK(rc == KEEL_EINVAL && *err.text);
        return NULL;
    }
    check_fields(diagnosis);
    check_printing(diagnosis);
    return diagnosis;
}
