/* The verdict as a page. Every text from a log is escaped, and the page's policy forbids scripts besides. */
#include <string.h>

#include "base/text.h"
#include "diagnose/diagnose.h"
#include "diagnose/view.h"

static const char head[] =
    "<!DOCTYPE html>\n<html lang=en><meta charset=utf-8>\n"
    "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
    "<meta name=viewport content=\"width=device-width, initial-scale=1\">\n<style>\n"
    ":root{color-scheme:light dark;--ink:#1c2330;--soft:#5d6878;--line:#dde2ea;--paper:#fff;--well:#f4f6f9;"
    "--cause:#c62f3e;--wait:#c27b08;--end:#5d6878;--other:#7a5cc4;--last:#1f8a5b}\n"
    "@media(prefers-color-scheme:dark){:root{--ink:#e4e8ef;--soft:#9aa5b5;--line:#323a47;--paper:#14181f;"
    "--well:#1d232d;--cause:#ff6b78;--wait:#f0b040;--end:#9aa5b5;--other:#b09af0;--last:#4cc790}}\n"
    "body{font:15px/1.5 system-ui,sans-serif;color:var(--ink);background:var(--paper);max-width:1060px;"
    "margin:28px auto;padding:0 20px;overflow-wrap:anywhere}\n"
    "h1{font-size:24px;line-height:1.3;margin:8px 0 10px}\n"
    "h2{font-size:12px;letter-spacing:.08em;text-transform:uppercase;color:var(--soft);margin:22px 0 6px}\n"
    ".class{background:var(--cause);color:var(--paper);border-radius:4px;padding:2px 9px;font-weight:600}\n"
    ".class.none{background:var(--last)} .soft{color:var(--soft);font-size:13px} p,ol,ul{margin:4px 0}\n"
    ".pair{display:flex;flex-wrap:wrap;gap:0 32px} .pair>*{flex:1 1 420px} ol,ul{padding-left:22px}\n"
    "pre{background:var(--well);border-radius:4px;padding:6px 10px;margin:2px 0 10px;font-size:12px;"
    "white-space:pre-wrap}\n"
    "svg{width:100%;font-size:12px} svg text{fill:var(--ink)} svg .soft{fill:var(--soft);font-size:11px}\n"
    ".rail{stroke:var(--line)} .guilty{fill:var(--cause);opacity:.09} .waited{fill:var(--wait);opacity:.25}\n"
    ".cause{fill:var(--cause)} .wait{fill:var(--wait)} .end{fill:var(--end)} .other{fill:var(--other)}\n"
    ".last{fill:var(--last)} .edge{fill:none;stroke:var(--soft);stroke-width:1.5}\n"
    ".inferred{stroke-dasharray:5 4} svg .inside{fill:var(--paper);font-weight:600}\n</style>\n";

static void print_between(const char *before, const char *text, const char *after, FILE *out)
{
    fputs(before, out);
    keel_print_escaped(text, out);
    fputs(after, out);
}

static void print_lines(const char *title, const json_t *entries, FILE *out)
{
    if (json_array_size(entries))
        fprintf(out, "<h2>%s</h2>\n", title);
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i);
        print_between("<div class=soft>", keel_text_at(entry, "file"), "", out);
        fprintf(out, ":%lld", keel_number_at(entry, "line"));
        if (*keel_text_at(entry, "who"))
            print_between(" &middot; ", keel_text_at(entry, "who"), "", out);
        if (json_object_get(entry, "standing"))
            print_between(" &middot; ", keel_text_at(entry, "says"), "", out);
        if (*keel_text_at(entry, "standing"))
            print_between(" (", keel_text_at(entry, "standing"), ")", out);
        print_between("</div><pre>", keel_text_at(entry, "text"), "</pre>\n", out);
    }
}

/* Items are texts, or objects with a subject and a statement. */
static void print_list(const char *title, const json_t *items, const char *subject, const char *statement,
                       FILE *out)
{
    const char *tag = strcmp(title, "Chain") == 0 ? "ol" : "ul";
    if (json_array_size(items) == 0)
        return;
    fprintf(out, "<h2>%s</h2>\n<%s>\n", title, tag);
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        fputs("<li>", out);
        if (subject && *keel_text_at(item, subject))
            print_between("<b>", keel_text_at(item, subject), "</b>: ", out);
        print_between("", statement ? keel_text_at(item, statement) : json_string_value(item), "\n", out);
    }
    fprintf(out, "</%s>\n", tag);
}

void keel_print_page(const json_t *diagnosis, FILE *out)
{
    const char *class = keel_text_at(diagnosis, "class");
    const json_t *charts = json_object_get(diagnosis, "charts"), *read = json_object_get(diagnosis, "read");
    char size[32];
    fputs(head, out);
    print_between("<title>keel diagnose: ", class, "</title>\n", out);
    print_between(strcmp(class, "none") == 0 ? "<span class=\"class none\">" : "<span class=class>", class,
                  "</span>\n", out);
    print_between("<h1>", keel_text_at(diagnosis, "summary"), "</h1>\n<div class=pair><div>\n", out);
    print_list("Chain", json_object_get(diagnosis, "chain"), "who", "what", out);
    print_between("<h2>To do</h2>\n<p>", keel_text_at(diagnosis, "advice"), "</p>\n", out);
    print_list("Missing", json_object_get(diagnosis, "missing"), NULL, NULL, out);
    fputs("</div>\n", out);
    keel_draw_waits(charts, out);
    fputs("</div>\n", out);
    keel_draw_timeline(charts, out);
    print_lines("Evidence", json_object_get(diagnosis, "evidence"), out);
    print_lines("Also found", json_object_get(diagnosis, "also"), out);
    print_list("Notes", json_object_get(diagnosis, "notes"), NULL, NULL, out);
    print_list("Not read", json_object_get(diagnosis, "not_read"), "file", "reason", out);
    fprintf(out, "<p class=soft>Files read: %lld (%s, %lld lines). Keel " KEEL_VERSION "</p>\n</html>\n",
            keel_number_at(read, "files"), keel_format_size(size, (uint64_t)keel_number_at(read, "bytes")),
            keel_number_at(read, "lines"));
}
