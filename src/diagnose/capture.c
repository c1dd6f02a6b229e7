#include "diagnose/capture.h"

#include <signal.h>

#include "base/util.h"
#include "diagnose/containers.h"

enum { LONGEST_WORD = 160 };

const char *const keel_number_names[F_COUNT] = {
    "rank",  "local", "task",        "member", "pid",    "launcher", "device", "bus",     "size",
    "world", "peer",  "peer_device", "status", "signal", "seq",      "done",   "timeout",
};
const char *const keel_word_names[W_COUNT] = {"host", "group", "op",     "shape",
                                              "type", "addr",  "server", "peer_addr"};

bool keel_capture_find(const char *name, size_t length, struct keel_capture *capture)
{
    static const struct {
        const char *name;
        struct keel_capture capture;
    } special[] = {
        {"n", {CAPTURE_NUMBER, KEEL_NONE}},
        {"w", {CAPTURE_NAME, KEEL_NONE}},
        {"end", {CAPTURE_WORD_END, KEEL_NONE}},
        {"status", {CAPTURE_STATUS, F_STATUS}},
        {"signal", {CAPTURE_SIGNAL, F_SIGNAL}},
        {"bus", {CAPTURE_BUS, F_BUS}},
        {"timeout_ms", {CAPTURE_MILLISECONDS, F_TIMEOUT}},
        {"peers", {CAPTURE_LIST, F_PEER}},
        {"tasks", {CAPTURE_LIST, F_TASK}},
        {"time", {CAPTURE_STAMP, KEEL_NONE}},
        {"host", {CAPTURE_NAME, W_HOST}},
        {"op", {CAPTURE_NAME, W_OP}},
        {"group", {CAPTURE_TEXT, W_GROUP}},
        {"shape", {CAPTURE_TEXT, W_SHAPE}},
        {"type", {CAPTURE_TEXT, W_TYPE}},
        {"addr", {CAPTURE_ADDRESS, W_ADDR}},
        {"peer_addr", {CAPTURE_ADDRESS, W_PEER_ADDR}},
        {"server", {CAPTURE_ADDRESS, W_SERVER}},
    };
    const char *end = name + length;
    for (size_t i = 0; i < KEEL_COUNT_OF(special); i++) {
        *capture = special[i].capture;
        if (keel_read_text(name, end, special[i].name) == end)
            return true;
    }
    for (int field = 0; field < F_COUNT; field++) {
        *capture = (struct keel_capture){CAPTURE_NUMBER, field};
        if (keel_read_text(name, end, keel_number_names[field]) == end)
            return true;
    }
    return false;
}

static const char *read_signal(const char *at, const char *end, int32_t *number)
{
    static const struct {
        int number;
        const char *name, *description;
    } signals[] = {
        {SIGHUP, "SIGHUP", "Hangup"},
        {SIGINT, "SIGINT", "Interrupt"},
        {SIGILL, "SIGILL", "Illegal instruction"},
        {SIGABRT, "SIGABRT", "Aborted"},
        {SIGBUS, "SIGBUS", "Bus error"},
        {SIGFPE, "SIGFPE", "Floating point exception"},
        {SIGKILL, "SIGKILL", "Killed"},
        {SIGSEGV, "SIGSEGV", "Segmentation fault"},
        {SIGTERM, "SIGTERM", "Terminated"},
    };
    for (size_t i = 0; i < KEEL_COUNT_OF(signals); i++) {
        const char *next = keel_read_text(at, end, signals[i].name);
        if (next || (next = keel_read_text(at, end, signals[i].description))) {
            *number = signals[i].number;
            return next;
        }
    }
    return keel_read_number(at, end, number);
}

/* Python reports a signal as -N, a shell as 128 + N, and a launcher that passes -N on as 256 - N. */
static void store_status(const char *at, const char *end, struct keel_fields *fields)
{
    int32_t value = 0;
    keel_read_number(at + (*at == '-'), end, &value);
    if (*at == '-' && value > 1)
        fields->number[F_SIGNAL] = value;
    else if (value > 128 && value <= 128 + SIGTERM)
        fields->number[F_SIGNAL] = value - 128;
    else if (value == 256 - SIGKILL || value == 256 - SIGSEGV || value == 256 - SIGABRT)
        fields->number[F_SIGNAL] = 256 - value;
    else
        fields->number[F_STATUS] = value;
}

static int hex_value(char c)
{
    return keel_is_digit(c) ? c - '0' : (c | 0x20) >= 'a' && (c | 0x20) <= 'f' ? (c | 0x20) - 'a' + 10 : -1;
}

/* "0000:3b:00.0", "3b:00.0", "0x3b", or NCCL's "3b000". */
static const char *read_bus(const char *at, const char *end, int32_t *bus)
{
    const char *bare = keel_read_text(at, end, "0x"), *start = bare ? bare : at;
    uint64_t parts[3] = {0};
    int last = 0;
    for (at = start; at < end; at++) {
        if (hex_value(*at) >= 0)
            parts[last] = parts[last] * 16 + (uint64_t)hex_value(*at);
        else if (*at == ':' && last < 2 && at + 1 < end && hex_value(at[1]) >= 0)
            last++;
        else
            break;
    }
    uint64_t value = last == 2 ? parts[0] << 8 | parts[1] : last == 1 || bare ? parts[0] : parts[0] >> 12;
    *bus = (int32_t)(value & 0xffffff);
    return at > start ? at : NULL;
}

static const char *reach_list(const char *at, const char *end)
{
    const char *last = NULL;
    for (; at < end && (keel_is_digit(*at) || (*at && strchr(",-[] ", *at))); at++)
        if (keel_is_digit(*at))
            last = at + 1;
    return last;
}

static const char *reach_word(enum keel_capture_kind kind, const char *at, const char *end)
{
    const char *start = at;
    if (end - at > LONGEST_WORD)
        end = at + LONGEST_WORD;
    if (kind == CAPTURE_TEXT)
        return end;
    while (at < end && (keel_is_name_char(*at) || (kind == CAPTURE_ADDRESS && *at == ':')))
        at++;
    while (at > start && (at[-1] == '.' || at[-1] == ':'))
        at--;
    return kind == CAPTURE_ADDRESS && at == start ? NULL : at;
}

const char *keel_capture_reach(struct keel_capture capture, const char *at, const char *end)
{
    int32_t number;
    int64_t time;
    switch (capture.kind) {
    case CAPTURE_NUMBER:
    case CAPTURE_MILLISECONDS:
        return keel_read_number(at, end, &number);
    case CAPTURE_STATUS:
        return keel_read_number(at + (at < end && *at == '-'), end, &number);
    case CAPTURE_SIGNAL:
        return read_signal(at, end, &number);
    case CAPTURE_BUS:
        return read_bus(at, end, &number);
    case CAPTURE_LIST:
        return reach_list(at, end);
    case CAPTURE_STAMP:
        return keel_read_stamp(at, end, &time);
    case CAPTURE_WORD_END:
        return at < end && (keel_is_letter(*at) || keel_is_digit(*at) || *at == '_') ? NULL : at;
    default:
        return reach_word(capture.kind, at, end);
    }
}

void keel_capture_store(struct keel_capture capture, const char *at, const char *end,
                        struct keel_fields *fields)
{
    struct keel_span span = {at, (size_t)(end - at)};
    if (capture.kind == CAPTURE_STAMP)
        keel_read_stamp(at, end, &fields->time);
    if (capture.field == KEEL_NONE)
        return;
    switch (capture.kind) {
    case CAPTURE_NUMBER:
        keel_read_number(at, end, &fields->number[capture.field]);
        break;
    case CAPTURE_MILLISECONDS:
        keel_read_number(at, end, &fields->number[capture.field]);
        fields->number[capture.field] /= 1000;
        break;
    case CAPTURE_STATUS:
        store_status(at, end, fields);
        break;
    case CAPTURE_SIGNAL:
        read_signal(at, end, &fields->number[capture.field]);
        break;
    case CAPTURE_BUS:
        read_bus(at, end, &fields->number[capture.field]);
        break;
    case CAPTURE_LIST:
        fields->list = span;
        fields->list_field = (enum keel_number)capture.field;
        break;
    default:
        if (capture.kind == CAPTURE_ADDRESS) { /* a lone colon starts a port */
            const char *colon = memchr(at, ':', span.length);
            if (colon && colon == memrchr(at, ':', span.length))
                span.length = (size_t)(colon - at);
        }
        if (capture.field == W_HOST)
            fields->flags &= ~(unsigned)LINE_OWN_HOST;
        fields->word[capture.field] = span;
    }
}
