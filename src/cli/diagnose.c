#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/inquiry.h"
#include "diagnose/view.h"

enum { NO_FAULT = 0, FAULT = 1, COULD_NOT = 2 };

static const char help[] =
    "Usage: keel diagnose [FLAGS] PATH...\n"
    "Say why a job failed, and which rank is to blame. A PATH is a log, a folder, an archive,\n"
    "the output of `keel parse`, or - for standard input.\n"
    "Exits with 0 if no fault was found, 1 for a fault, 2 if it could not do its work.\n\n"
    "  --json          print the diagnosis as JSON\n"
    "  --html FILE     also write it as a page, with a timeline and the wait graph\n" KEEL_INQUIRY_HELP;

struct outputs {
    const char *json, *html;
};

static bool write_page(const json_t *diagnosis, const char *path)
{
    FILE *out = keel_cli_open_output(path);
    if (out)
        keel_print_page(diagnosis, out);
    return out && keel_cli_close_output(out, path);
}

/* Whoever takes --html for a switch like --json puts a log after it. */
static bool holds_no_page(const char *path)
{
    struct stat found;
    FILE *file = stat(path, &found) == 0 && S_ISREG(found.st_mode) ? fopen(path, "re") : NULL;
    int first = file ? fgetc(file) : EOF;
    if (file)
        fclose(file);
    return first != EOF && first != '<';
}

static int diagnose(struct keel_inquiry *inquiry, void *context)
{
    const struct outputs *outputs = context;
    struct keel_error err;
    json_t *diagnosis;
    bool page_only = outputs->html && strcmp(outputs->html, "-") == 0;
    if (page_only && outputs->json)
        return keel_cli_fail(COULD_NOT, "--json and `--html -` both want standard output");
    if (outputs->html && !page_only && holds_no_page(outputs->html))
        return keel_cli_fail(COULD_NOT, "--html would overwrite %s, which is no page; name the page to write",
                             outputs->html);
    inquiry->charts = outputs->html;
    if (keel_diagnose(inquiry, &diagnosis, &err) != KEEL_OK)
        return keel_cli_fail(COULD_NOT, "%s", err.text);
    bool written = !outputs->html || write_page(diagnosis, outputs->html);
    json_object_del(diagnosis, "charts");
    if (outputs->json) {
        json_dumpf(diagnosis, stdout, JSON_INDENT(2));
        putchar('\n');
    } else if (!page_only) {
        keel_print_verdict(diagnosis, keel_cli_screen(stdout), stdout);
    }
    bool healthy = strcmp(keel_text_at(diagnosis, "class"), "none") == 0;
    json_decref(diagnosis);
    return keel_cli_finish_output() != 0 || !written ? COULD_NOT : healthy ? NO_FAULT : FAULT;
}

int keel_cli_diagnose(int argc, char **argv)
{
    struct outputs outputs = {0};
    const struct keel_cli_flag flags[] = {
        {"--json", false, &outputs.json}, {"--html", true, &outputs.html}, {0}};
    return keel_cli_inquire(argc, argv, help, flags, diagnose, &outputs);
}

/* The agent has named the rank and its signal, and shown its last lines with any traceback. */
static bool adds_to_agent(const json_t *diagnosis)
{
    const char *class = keel_text_at(diagnosis, "class"), *rule = keel_text_at(diagnosis, "rule");
    return strcmp(class, "none") != 0 && strcmp(class, "unknown") != 0 &&
           strcmp(rule, "python.exception") != 0 && strcmp(rule, "topic.program") != 0 &&
           strncmp(rule, "keel.", strlen("keel.")) != 0 && strncmp(rule, "signal.", strlen("signal.")) != 0 &&
           strcmp(rule, class) != 0;
}

static void explain(char *log_folder)
{
    struct keel_inquiry inquiry = {.paths = &log_folder, .path_count = 1};
    json_t *diagnosis;
    if (keel_diagnose(&inquiry, &diagnosis, NULL) != KEEL_OK)
        return;
    if (adds_to_agent(diagnosis)) {
        keel_cli_fail(0, "diagnosis (%s): %s", keel_text_at(diagnosis, "class"),
                      keel_text_at(diagnosis, "summary"));
        keel_cli_fail(0, "%s", keel_text_at(diagnosis, "advice"));
        keel_cli_fail(0, "for the evidence: keel diagnose %s", log_folder);
    }
    json_decref(diagnosis);
}

/* In a child, so that nothing in the logs can change the job's exit status, and Ctrl-C can end it. */
void keel_cli_explain_failure(char *log_folder)
{
    pid_t child = fork();
    if (child == 0) {
        sigset_t none;
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, NULL);
        explain(log_folder);
        _exit(0);
    }
    if (child > 0)
        waitpid(child, NULL, 0);
}
