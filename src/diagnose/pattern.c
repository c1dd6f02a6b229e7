#include "diagnose/pattern.h"

#include <stdlib.h>
#include <strings.h>

#include "diagnose/capture.h"

enum { MOST_CHOICES = 256, MOST_TOKENS = 64, LONGEST_SOURCE = 2048 };

enum token_kind { TOKEN_END, TOKEN_TEXT, TOKEN_GAP, TOKEN_CAPTURE, TOKEN_MESSAGE_START, TOKEN_LINE_END };

struct keel_token {
    enum token_kind kind;
    struct keel_span text;
    struct keel_capture capture;
};

/* ---- Compiling ---- */

/* The first of `stops` that is neither escaped nor in inner braces, or else the end of the text. */
static const char *find_outside_braces(const char *at, const char *stops)
{
    for (int depth = 0; *at && (depth > 0 || !strchr(stops, *at)); at++) {
        depth += (*at == '{') - (*at == '}');
        at += *at == '\\' && at[1];
    }
    return at;
}

static int read_capture(const char **at, struct keel_token *token, struct keel_error *err)
{
    const char *name = *at + 1, *close = strchr(name, '}');
    if (!close)
        return keel_fail(err, KEEL_EINVAL, "a { is not closed; write \\{ for the character itself");
    if (!keel_capture_find(name, (size_t)(close - name), &token->capture))
        return keel_fail(err, KEEL_EINVAL, "{%.*s} is no field", (int)(close - name), name);
    token->kind = TOKEN_CAPTURE;
    *at = close + 1;
    return KEEL_OK;
}

static void read_fixed_text(const char **at, char **storage, struct keel_token *token)
{
    const char *from = *at;
    *token = (struct keel_token){.kind = TOKEN_TEXT, .text.at = *storage};
    for (; *from && *from != '*' && *from != '{' && strcmp(from, "$") != 0; from++) {
        from += *from == '\\' && from[1];
        (*storage)[token->text.length++] = *from;
    }
    *storage += token->text.length;
    *at = from;
}

static void note_digits(struct keel_pattern *pattern, const struct keel_token *tokens, size_t count)
{
    for (const struct keel_token *token = tokens; token < tokens + count; token++) {
        bool *found = token->text.at == pattern->anchor.at ? &pattern->digits_in_anchor
                                                           : &pattern->digits_outside_anchor;
        for (size_t i = 0; i < token->text.length; i++)
            *found |= keel_is_digit(token->text.at[i]);
    }
}

static int tokenize(struct keel_pattern *pattern, const char *at, struct keel_error *err)
{
    struct keel_token tokens[MOST_TOKENS + 1] = {{.kind = *at == '^' ? TOKEN_MESSAGE_START : TOKEN_GAP}};
    char *storage = pattern->storage;
    size_t count = 1;
    for (at += *at == '^'; *at; count++) {
        struct keel_token *token = &tokens[count];
        if (count == MOST_TOKENS)
            return keel_fail(err, KEEL_EINVAL, "the pattern has more than %d parts", MOST_TOKENS);
        if (*at == '*' || strcmp(at, "$") == 0)
            token->kind = *at++ == '*' ? TOKEN_GAP : TOKEN_LINE_END;
        else if (*at != '{')
            read_fixed_text(&at, &storage, token);
        else if (read_capture(&at, token, err) != KEEL_OK)
            return KEEL_EINVAL;
        pattern->weight += token->text.length;
        if (token->text.length > pattern->anchor.length)
            pattern->anchor = token->text;
    }
    note_digits(pattern, tokens, count);
    pattern->tokens = memcpy(keel_allocate(count + 1, sizeof *tokens), tokens, count * sizeof *tokens);
    return KEEL_OK;
}

static int add_choices(struct keel_patterns *patterns, const char *source, struct keel_pattern model,
                       size_t limit, struct keel_error *err)
{
    const char *open = find_outside_braces(source, "{");
    while (*open && *find_outside_braces(open + 1, "|}") != '|')
        open = find_outside_braces(open + 1, "{");
    const char *close = *open ? find_outside_braces(open + 1, "}") : open;
    if (!*close) {
        if (patterns->count == limit)
            return keel_fail(err, KEEL_EINVAL, "the pattern allows more than %d choices", MOST_CHOICES);
        model.storage = keel_allocate(strlen(source) + 1, 1);
        KEEL_PUSH(*patterns, model);
        return tokenize(&patterns->at[patterns->count - 1], source, err);
    }
    int rc = KEEL_OK;
    for (const char *at = open, *stop; at < close && rc == KEEL_OK; at = stop) {
        stop = find_outside_braces(++at, "|}");
        char *choice =
            keel_format("%.*s%.*s%s", (int)(open - source), source, (int)(stop - at), at, close + 1);
        rc = add_choices(patterns, choice, model, limit, err);
        free(choice);
    }
    return rc;
}

int keel_patterns_add(struct keel_patterns *patterns, const char *source, bool caseless, int32_t rule,
                      struct keel_error *err)
{
    if (strlen(source) > LONGEST_SOURCE)
        return keel_fail(err, KEEL_EINVAL, "the pattern is longer than %d bytes", LONGEST_SOURCE);
    struct keel_pattern model = {.caseless = caseless, .rule = rule};
    return add_choices(patterns, source, model, patterns->count + MOST_CHOICES, err);
}

void keel_patterns_free(struct keel_patterns *patterns)
{
    KEEL_EACH (pattern, *patterns) {
        free(pattern->tokens);
        free(pattern->storage);
    }
    free(patterns->at);
}

/* ---- Matching ---- */

/* HOPELESS: a gap tried every place. Widening an earlier gap cannot help, which keeps matching linear. */
enum outcome { MATCHED, FAILED, HOPELESS };

struct attempt {
    const struct keel_pattern *pattern;
    const char *end, *found;
    struct keel_fields *fields;
    /* For each capture, the last run of places at which it has ended in vain. To try them again would take
     * exponential time. Only those with their bit in `begun` are set. */
    struct keel_span *in_vain;
    uint64_t begun;
};

static enum outcome match_from(struct attempt *attempt, const struct keel_token *token, const char *at);

static bool text_at(const struct attempt *attempt, struct keel_span text, const char *at)
{
    if ((size_t)(attempt->end - at) < text.length)
        return false;
    return attempt->pattern->caseless ? strncasecmp(at, text.at, text.length) == 0
                                      : *at == *text.at && memcmp(at, text.at, text.length) == 0;
}

static enum outcome match_gap(struct attempt *attempt, const struct keel_token *next, const char *at)
{
    for (; at <= attempt->end; at++) {
        if (next->kind == TOKEN_TEXT && !attempt->pattern->caseless &&
            !(at = memchr(at, *next->text.at, (size_t)(attempt->end - at))))
            break;
        enum outcome outcome = match_from(attempt, next, at);
        if (outcome == MATCHED)
            attempt->found = at; /* the first gap returns last */
        if (outcome != FAILED)
            return outcome;
    }
    return HOPELESS;
}

static enum outcome match_capture(struct attempt *attempt, const struct keel_token *token, const char *at)
{
    const char *reach = keel_capture_reach(token->capture, at, attempt->end);
    if (!reach)
        return FAILED;
    bool shortest = token->capture.kind >= CAPTURE_NAME && token[1].kind != TOKEN_END;
    const char *stop = shortest ? at : reach;
    size_t index = (size_t)(token - attempt->pattern->tokens);
    struct keel_span *tried = &attempt->in_vain[index];
    if (!(attempt->begun >> index & 1) || (size_t)(stop - tried->at) > tried->length)
        *tried = (struct keel_span){stop, 0};
    attempt->begun |= UINT64_C(1) << index;
    for (stop = tried->at + tried->length; stop <= reach; stop++, tried->length++) {
        enum outcome outcome = match_from(attempt, token + 1, stop);
        if (outcome == MATCHED && attempt->fields)
            keel_capture_store(token->capture, at, stop, attempt->fields);
        if (outcome != FAILED)
            return outcome;
    }
    return FAILED;
}

static enum outcome match_from(struct attempt *attempt, const struct keel_token *token, const char *at)
{
    for (; token->kind == TOKEN_TEXT; at += token++->text.length)
        if (!text_at(attempt, token->text, at))
            return FAILED;
    if (token->kind == TOKEN_GAP)
        return match_gap(attempt, token + 1, at);
    if (token->kind == TOKEN_CAPTURE)
        return match_capture(attempt, token, at);
    return token->kind == TOKEN_END || at == attempt->end ? MATCHED : FAILED;
}

const char *keel_pattern_match(const struct keel_pattern *pattern, const struct keel_line *line,
                               struct keel_fields *fields)
{
    struct keel_span in_vain[MOST_TOKENS];
    struct attempt attempt = {.pattern = pattern, .end = line->end, .fields = fields, .in_vain = in_vain};
    if (pattern->tokens->kind == TOKEN_MESSAGE_START)
        return match_from(&attempt, pattern->tokens + 1, line->message) == MATCHED ? line->message : NULL;
    return match_gap(&attempt, pattern->tokens + 1, line->start) == MATCHED ? attempt.found : NULL;
}
