/* The types of the settings for checkpoints. Their values are kept as text, since each has several forms. */
#include <signal.h>
#include <string.h>
#include <strings.h>

#include "base/clock.h"
#include "base/settings_table.h"
#include "base/text.h"
#include "base/util.h"

static bool read_interval(const char *text, struct keel_interval *interval)
{
    *interval = (struct keel_interval){0};
    if (keel_quantity_parse(text, keel_no_units, &interval->steps))
        return true;
    /* A fraction without a unit is neither. */
    interval->steps = 0;
    return text[strspn(text, "0123456789. ")] && keel_quantity_parse(text, keel_time_units, &interval->ns) &&
           interval->ns < KEEL_NEVER / 2;
}

struct keel_interval keel_interval_of(const char *every)
{
    struct keel_interval interval;
    read_interval(every, &interval);
    return interval;
}

static bool is_interval(char *text)
{
    struct keel_interval interval;
    return read_interval(text, &interval);
}

int keel_signal_of(const char *text)
{
    static const int usable[] = {SIGHUP,  SIGINT,  SIGQUIT, SIGUSR1, SIGUSR2,
                                 SIGALRM, SIGTERM, SIGURG,  SIGXCPU, SIGPWR};
    int64_t number;
    if (!keel_quantity_parse(text, keel_no_units, &number))
        number = 0;
    const char *name = strncasecmp(text, "SIG", 3) == 0 ? text + 3 : text;
    for (size_t i = 0; i < KEEL_COUNT_OF(usable); i++)
        if (number == usable[i] || keel_is_word(name, sigabbrev_np(usable[i])))
            return usable[i];
    return 0;
}

static bool is_signal(char *text)
{
    return keel_is_word(text, "none") || keel_signal_of(text);
}

bool keel_resumes_never(const char *resume)
{
    return keel_is_word(resume, "never");
}

const char *keel_resume_path(const char *resume)
{
    return keel_is_word(resume, "auto") || keel_resumes_never(resume) ? NULL : resume;
}

static bool is_resume(char *text)
{
    return *text != '\0';
}

/* clang-format off */
const struct keel_value_type
    keel_optional_folder_type = {KEEL_STORE_STRING, "DIR", .range = "a path", .is_path = true},
    keel_interval_type = {KEEL_STORE_STRING, "N|TIME", "a number of steps, or a time with its unit",
                          .check = is_interval},
    keel_signal_type = {KEEL_STORE_STRING, "SIGNAL",
                        "none, HUP, INT, QUIT, USR1, USR2, ALRM, TERM, URG, XCPU or PWR, by name or number",
                        .check = is_signal},
    keel_resume_type = {KEEL_STORE_STRING, "FROM", "auto, never, or the path of a checkpoint or of a directory "
                        "of them", .check = is_resume, .is_path = true};
/* clang-format on */
