/* Times as logs print them. Zones are skipped: most lines have none, and a host's logs agree on its own. */
#include "diagnose/fields.h"

struct date {
    int year, month, day;
};

int64_t keel_day_start(int year, int month, int day)
{
    static const int before[] = {0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334};
    int64_t last = year - (month <= 2); /* the last year whose February is over */
    int64_t leap_days = last / 4 - last / 100 + last / 400 - 477;
    return ((year - 1970) * INT64_C(365) + leap_days + before[month - 1] + day - 1) * 86400000;
}

static inline const char *digits(const char *at, const char *end, int count, int *value)
{
    if (!at || end - at < count)
        return NULL;
    int sum = 0;
    for (int i = 0; i < count; i++) {
        if (!keel_is_digit(at[i]))
            return NULL;
        sum = sum * 10 + at[i] - '0';
    }
    *value = sum;
    return at + count;
}

static inline const char *one_of(const char *at, const char *end, const char *choices)
{
    for (; at && at < end && *choices; choices++)
        if (*at == *choices)
            return at + 1;
    return NULL;
}

static const char *skip_zone(const char *at, const char *end)
{
    int part;
    const char *hours = digits(one_of(at, end, "+-"), end, 2, &part);
    const char *colon = one_of(hours, end, ":");
    const char *zone = hours ? digits(colon ? colon : hours, end, 2, &part) : one_of(at, end, "Z");
    return zone ? zone : at;
}

static const char *read_clock(const char *at, const char *end, int64_t *time)
{
    int hour = 0, minute = 0, second = 0, milli = 0;
    at = one_of(digits(at, end, 2, &hour), end, ":");
    at = one_of(digits(at, end, 2, &minute), end, ":");
    if (!(at = digits(at, end, 2, &second)))
        return NULL;
    if (end - at > 1 && (*at == '.' || *at == ',' || *at == ':') && keel_is_digit(at[1])) {
        digits(++at, end, 3, &milli);
        while (at < end && (keel_is_digit(*at) || *at == '.'))
            at++;
    }
    *time = ((hour * 60 + minute) * 60 + second) * 1000 + milli;
    return skip_zone(at, end);
}

/* 2025-03-04, 2025/03/04, 03/04/2025, 03-04, and glog's 0304 or 304. */
static const char *read_numeric_date(const char *at, const char *end, struct date *date)
{
    int first = 0;
    const char *next = one_of(digits(at, end, 4, &first), end, "-/");
    if (next) {
        date->year = first;
        return digits(one_of(digits(next, end, 2, &date->month), end, "-/"), end, 2, &date->day);
    }
    if ((next = digits(one_of(digits(at, end, 2, &date->month), end, "-/"), end, 2, &date->day))) {
        const char *year = digits(one_of(next, end, "/"), end, 4, &date->year);
        return year ? year : next;
    }
    if (!(next = digits(at, end, 4, &first)))
        next = digits(at, end, 3, &first);
    date->month = first / 100;
    date->day = first % 100;
    return next;
}

/* "Mar  4", with or without a weekday before it. */
static const char *read_named_date(const char *at, const char *end, struct date *date)
{
    static const char months[] = "JanFebMarAprMayJunJulAugSepOctNovDec";
    if (end - at < 15 || at[3] != ' ')
        return NULL;
    if (keel_is_letter(at[4]))
        at += 4;
    for (int month = 0; month < 12; month++)
        if (memcmp(at, months + 3 * month, 3) == 0)
            date->month = month + 1;
    return keel_read_number(at + 4 + (at[4] == ' '), end, &date->day);
}

const char *keel_read_stamp(const char *at, const char *end, int64_t *time)
{
    if (!at || end - at < 12)
        return NULL;
    struct date date = {.year = KEEL_NO_YEAR};
    int64_t clock = 0;
    bool named = !keel_is_digit(*at);
    at = named ? read_named_date(at, end, &date) : read_numeric_date(at, end, &date);
    at = read_clock(one_of(at, end, " T-_"), end, &clock);
    if (!at || date.month < 1 || date.month > 12 || date.day < 1 || date.day > 31)
        return NULL;
    int year = 0;
    const char *after_year = named ? digits(one_of(at, end, " "), end, 4, &year) : NULL;
    if (after_year && year >= 1990 && (after_year == end || !keel_is_name_char(*after_year))) {
        date.year = year;
        at = after_year;
    }
    /* A device whose clock was never set counts from 1970: that is no time at all. */
    *time = date.year < KEEL_NO_YEAR ? 0 : keel_day_start(date.year, date.month, date.day) + clock;
    return at;
}
