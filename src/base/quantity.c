#include "base/quantity.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/text.h"
#include "base/util.h"

const struct keel_unit keel_no_units[] = {{1, {""}}, {0}};

const struct keel_unit keel_time_units[] = {
    {86400 * KEEL_SECOND, {"d", "day", "days"}},
    {3600 * KEEL_SECOND, {"h", "hour", "hours"}},
    {60 * KEEL_SECOND, {"m", "min", "minute", "minutes"}},
    {KEEL_SECOND, {"s", "", "sec", "second", "seconds"}},
    {KEEL_MS, {"ms"}},
    {KEEL_US, {"us"}},
    {1, {"ns"}},
    {0},
};

const struct keel_unit keel_size_units[] = {
    {INT64_C(1) << 40, {"TiB", "Ti", "T"}},
    {INT64_C(1000000000000), {"TB"}},
    {1 << 30, {"GiB", "Gi", "G"}},
    {1000000000, {"GB"}},
    {1 << 20, {"MiB", "Mi", "M"}},
    {1000000, {"MB"}},
    {1 << 10, {"KiB", "Ki", "K"}},
    {1000, {"KB"}},
    {1, {"B", ""}},
    {0},
};

bool keel_scan_digits(const char **text, int64_t *value)
{
    const char *next = *text;
    int64_t sum = 0;
    for (; isdigit((unsigned char)*next); next++)
        if (__builtin_mul_overflow(sum, 10, &sum) || __builtin_add_overflow(sum, *next - '0', &sum))
            return false;
    if (next == *text)
        return false;
    *text = next;
    *value = sum;
    return true;
}

/* 0 for a name that is no unit. */
static int64_t worth_of(const char *name, const struct keel_unit *units)
{
    for (const struct keel_unit *unit = units; unit->worth; unit++)
        for (size_t i = 0; i < KEEL_COUNT_OF(unit->names) && unit->names[i]; i++)
            if (keel_is_word(name, unit->names[i]))
                return unit->worth;
    return 0;
}

/* 0.DIGITS times worth, rounded down. Working from the last digit keeps it exact without overflow. */
static int64_t fraction_of(int64_t worth, const char *digits, size_t count)
{
    int64_t part = 0;
    while (count-- > 0)
        part = (part + (digits[count] - '0') * worth) / 10;
    return part;
}

bool keel_quantity_parse(const char *text, const struct keel_unit *units, int64_t *value)
{
    int64_t whole = 0, total;
    size_t decimals = 0;
    text += *text == '+';
    bool has_whole = keel_scan_digits(&text, &whole);
    if (*text == '.' && units != keel_no_units)
        decimals = strspn(++text, "0123456789");
    const char *unit = text + decimals;
    int64_t worth = worth_of(unit + strspn(unit, " \t"), units);
    if ((!has_whole && decimals == 0) || worth == 0 || __builtin_mul_overflow(whole, worth, &total) ||
        __builtin_add_overflow(total, fraction_of(worth, text, decimals), &total))
        return false;
    *value = total;
    return true;
}

const char *keel_quantity_format(char buffer[32], int64_t value, const struct keel_unit *units)
{
    while (value % units->worth != 0)
        units++;
    snprintf(buffer, 32, "%" PRId64 "%s", value / units->worth, value ? units->names[0] : "");
    return buffer;
}
