/* The verdict on one screen. */
#include <stdlib.h>

#include "base/text.h"
#include "base/util.h"
#include "diagnose/containers.h"
#include "diagnose/diagnose.h"
#include "diagnose/fields.h"
#include "diagnose/view.h"

enum { MARGIN = 10, MOST_EVIDENCE = 4, MOST_OTHERS = 3, UNLIMITED = 1 << 20, NARROWEST = 40 };

struct printer {
    FILE *out;
    size_t width; /* to the right of the margin */
    bool colour;
    const char *label; /* for the next line's margin */
};

static void start_line(struct printer *printer)
{
    fprintf(printer->out, "%s%-*s%s", printer->colour ? "\033[1m" : "", MARGIN, printer->label,
            printer->colour ? "\033[0m" : "");
    printer->label = "";
}

static size_t character_start(const char *text, size_t at)
{
    while (at > 0 && (text[at] & 0xc0) == 0x80)
        at--;
    return at;
}

/* Prints and frees the text. */
static void print_wrapped(struct printer *printer, char *text)
{
    for (const char *at = text; *at;) {
        size_t length = strlen(at);
        if (length > printer->width) {
            const char *space = memrchr(at, ' ', printer->width + 1);
            length = space && space > at ? (size_t)(space - at) : strcspn(at, " ");
        }
        start_line(printer);
        fprintf(printer->out, "%.*s\n", (int)length, at);
        at += length + strspn(at + length, " ");
    }
    free(text);
}

/* One line of a log, cropped so that the match stays in view. */
static void print_quote(struct printer *printer, const json_t *entry)
{
    const char *text = keel_text_at(entry, "text");
    size_t length = strlen(text), room = printer->width - 2,
           match = (size_t)keel_number_at(entry, "match_at");
    size_t start = 0;
    if (length > room && match > room / 4)
        start = character_start(text, KEEL_LESSER(match, length - (room - 3)));
    room -= start ? 3 : 0;
    size_t end = length - start > room ? character_start(text, start + room - 3) : length;
    start_line(printer);
    fprintf(printer->out, "  %s%s%.*s%s%s\n", printer->colour ? "\033[36m" : "", start ? "..." : "",
            (int)(end - start), text + start, end < length ? "..." : "", printer->colour ? "\033[0m" : "");
}

static void print_chain(struct printer *printer, const json_t *chain)
{
    printer->label = "Chain";
    for (size_t i = 0; i < json_array_size(chain) && json_array_size(chain) > 1; i++) {
        const json_t *step = json_array_get(chain, i);
        const char *who = keel_text_at(step, "who");
        print_wrapped(printer,
                      keel_format("%zu. %s%s%s", i + 1, who, *who ? ": " : "", keel_text_at(step, "what")));
    }
}

static void print_evidence(struct printer *printer, const json_t *evidence)
{
    printer->label = "Evidence";
    for (size_t i = 0; i < json_array_size(evidence) && i < MOST_EVIDENCE; i++) {
        const json_t *entry = json_array_get(evidence, i);
        start_line(printer);
        fprintf(printer->out, "%s:%lld\n", keel_text_at(entry, "file"), keel_number_at(entry, "line"));
        print_quote(printer, entry);
    }
}

static char *describe_other(const json_t *entry)
{
    const char *standing = keel_text_at(entry, "standing");
    if (json_is_string(entry))
        return keel_format("%s", json_string_value(entry));
    if (json_object_get(entry, "reason"))
        return keel_format("%s: %s", keel_text_at(entry, "file"), keel_text_at(entry, "reason"));
    return keel_format("%s (%s%s%s:%lld)", keel_text_at(entry, "says"), standing, *standing ? "; " : "",
                       keel_text_at(entry, "file"), keel_number_at(entry, "line"));
}

static void print_others(struct printer *printer, const char *label, const json_t *list)
{
    size_t count = json_array_size(list);
    printer->label = label;
    for (size_t i = 0; i < count && i < MOST_OTHERS; i++)
        print_wrapped(printer, describe_other(json_array_get(list, i)));
    if (count > MOST_OTHERS)
        print_wrapped(printer, keel_format("and %zu more, which --json lists", count - MOST_OTHERS));
}

static void print_field(struct printer *printer, const char *label, char *text)
{
    printer->label = label;
    print_wrapped(printer, text);
}

void keel_print_verdict(const json_t *diagnosis, struct keel_screen screen, FILE *out)
{
    struct printer printer = {.out = out,
                              .colour = screen.colour,
                              .width = screen.width ? (size_t)KEEL_GREATER(screen.width, NARROWEST) - MARGIN
                                                    : UNLIMITED};
    const char *class = keel_text_at(diagnosis, "class"), *culprit = keel_text_at(diagnosis, "culprit");
    const json_t *read = json_object_get(diagnosis, "read");
    char size[32];
    if (strcmp(class, "none") == 0) {
        print_field(&printer, "Verdict", keel_format("%s", keel_text_at(diagnosis, "cause")));
    } else {
        print_field(&printer, "Culprit",
                    keel_format("%s", *culprit ? culprit : "the logs single out no rank"));
        print_field(&printer, "Cause", keel_format("%s: %s", class, keel_text_at(diagnosis, "cause")));
        print_chain(&printer, json_object_get(diagnosis, "chain"));
        print_evidence(&printer, json_object_get(diagnosis, "evidence"));
        print_field(&printer, "To do", keel_format("%s", keel_text_at(diagnosis, "advice")));
    }
    print_others(&printer, "Missing", json_object_get(diagnosis, "missing"));
    print_others(&printer, "Also", json_object_get(diagnosis, "also"));
    print_others(&printer, "Note", json_object_get(diagnosis, "notes"));
    print_others(&printer, "Not read", json_object_get(diagnosis, "not_read"));
    print_field(&printer, "Read",
                keel_format("%lld file%s, %s", keel_number_at(read, "files"),
                            keel_number_at(read, "files") == 1 ? "" : "s",
                            keel_format_size(size, (uint64_t)keel_number_at(read, "bytes"))));
}
