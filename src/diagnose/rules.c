#include "diagnose/rules.h"

#include <stdlib.h>
#include <strings.h>

#include "base/util.h"
#include "diagnose/embedded.h"

#define FORMAT_VERSION "1"
#define HOW_TO_START                                                                                         \
    "a rule file starts with 'keel-rules " FORMAT_VERSION "', or with '{' if it is FaultDiag's"
#define BLANKS " \t"

enum { SHORTEST_ANCHOR = 3 };

const char *const keel_class_names[CLASS_COUNT] = {
    "unknown",
    "none",
    "device-oom",
    "host-oom",
    "disk-full",
    "shm-exhausted",
    "fd-limit",
    "device-hardware",
    "host-hardware",
    "network-link",
    "link-setup",
    "port-in-use",
    "collective-mismatch",
    "collective-timeout",
    "app-exception",
    "crash-signal",
    "device-kernel-error",
    "numerical",
    "data-io",
    "version-mismatch",
    "bad-config",
    "scheduler-kill",
};

const char *const keel_role_names[ROLE_COUNT] = {
    "harmless", "restart", "start", "success", "clear",   "stop",    "exit",  "accuse",  "cause",
    "ending",   "wait",    "lost",  "notice",  "hint",    "crash",   "state", "present", "setting",
    "fact",     "echo",    "error", "guess",   "trouble", "context", "topic", "finding",
};

struct parser {
    struct keel_rules *rules;
    struct keel_rule *rule; /* the one being read */
    const char *from;
    bool users, versioned, has_match;
};

int keel_name_index(const char *const *names, int count, const char *name)
{
    for (int i = 0; i < count; i++)
        if (strcasecmp(names[i], name) == 0)
            return i;
    return KEEL_NONE;
}

const struct keel_rule *keel_rules_find(const struct keel_rules *rules, const char *id)
{
    int32_t index = keel_map_get(&rules->by_id, keel_hash(id, strlen(id)));
    return index < 0 ? NULL : &rules->all.at[index];
}

const struct keel_rule *keel_rules_of_class(const struct keel_rules *rules, enum keel_class class)
{
    return keel_rules_find(rules, keel_class_names[class]);
}

int keel_rules_begin(struct keel_rules *rules, const char *id, enum keel_role role, struct keel_error *err)
{
    const char *bad = id;
    while (keel_is_name_char(*bad))
        bad++;
    if (*bad || !*id)
        return keel_fail(err, KEEL_EINVAL, "a rule needs a name of letters, digits, '.', '-' and '_'");
    if (keel_rules_find(rules, id))
        return keel_fail(err, KEEL_EINVAL, "there is a rule named %s already", id);
    *keel_map_at(&rules->by_id, keel_hash(id, strlen(id))) = (int32_t)rules->all.count;
    KEEL_PUSH(rules->all, (struct keel_rule){.id = keel_format("%s", id), .role = role});
    return KEEL_OK;
}

/* Cut the first word off *text. */
static char *next_word(char **text)
{
    char *word = *text + strspn(*text, BLANKS), *stop = word + strcspn(word, BLANKS);
    *text = stop + strspn(stop, BLANKS);
    *stop = '\0';
    return word;
}

static int read_option(struct keel_rule *rule, const char *option, struct keel_error *err)
{
    int class = keel_name_index(keel_class_names, CLASS_COUNT, option);
    if (class != KEEL_NONE)
        rule->class = (enum keel_class) class;
    else if (strcasecmp(option, "system") == 0)
        rule->system = true;
    else if (strcasecmp(option, "inherits") == 0)
        rule->inherits = true;
    else if (strcasecmp(option, "firm") == 0)
        rule->firm = true;
    else if (strcasecmp(option, "blames-peer") == 0)
        rule->blames = BLAMES_PEER;
    else if (strcasecmp(option, "blames-nobody") == 0)
        rule->blames = BLAMES_NOBODY;
    else
        return keel_fail(err, KEEL_EINVAL, "'%s' is neither a class nor an option", option);
    return KEEL_OK;
}

static int end_rule(const struct parser *parser, struct keel_error *err)
{
    const struct keel_rule *rule = parser->rule;
    if (rule && parser->users && !parser->has_match)
        return keel_fail(err, KEEL_EINVAL, "rule %s, which ends here, has no match line", rule->id);
    return KEEL_OK;
}

static int read_heading(struct parser *parser, enum keel_role role, char *rest, struct keel_error *err)
{
    int rc = end_rule(parser, err);
    if (rc != KEEL_OK || (rc = keel_rules_begin(parser->rules, next_word(&rest), role, err)) != KEEL_OK)
        return rc;
    parser->rule = &parser->rules->all.at[parser->rules->all.count - 1];
    parser->rule->users = parser->rule->firm = parser->users;
    parser->rule->from = parser->from ? keel_printable(parser->from, strlen(parser->from)) : NULL;
    parser->has_match = false;
    while (*rest && rc == KEEL_OK)
        rc = read_option(parser->rule, next_word(&rest), err);
    return rc;
}

static int read_match(struct parser *parser, const char *source, bool caseless, struct keel_error *err)
{
    struct keel_rules *rules = parser->rules;
    struct keel_patterns *patterns = parser->rule->role == ROLE_TOPIC ? &rules->topics : &rules->patterns;
    size_t first = patterns->count;
    int rc = keel_patterns_add(patterns, source, caseless, (int32_t)rules->all.count - 1, err);
    parser->has_match = true;
    for (size_t i = first; i < patterns->count && rc == KEEL_OK; i++)
        if (patterns->at[i].anchor.length < SHORTEST_ANCHOR)
            rc = keel_fail(err, KEEL_EINVAL, "the pattern needs %d fixed characters in a row",
                           SHORTEST_ANCHOR);
    return rc;
}

static int read_property(struct parser *parser, const char *key, const char *value, struct keel_error *err)
{
    static const char *const keys[] = {"says",   "advice", "causes",  "clears", "match",
                                       "imatch", "take",   "example", "within"};
    enum { SAYS, ADVICE, CAUSES, CLEARS, MATCH, IMATCH, TAKE, EXAMPLE, WITHIN };
    struct keel_rule *rule = parser->rule;
    int which = keel_name_index(keys, KEEL_COUNT_OF(keys), key);
    if (which == KEEL_NONE)
        return keel_fail(err, KEEL_EINVAL, "'%s' is neither a role nor a property of a rule", key);
    if (!rule)
        return keel_fail(err, KEEL_EINVAL, "'%s' stands before any rule; start one, as in 'cause NAME CLASS'",
                         key);
    if (which == MATCH || which == IMATCH)
        return read_match(parser, value, which == IMATCH, err);
    if (which == TAKE)
        return keel_patterns_add(&rule->takes, value, false, KEEL_NONE, err);
    if (which == WITHIN) {
        const char *end = value + strlen(value);
        return keel_read_number(value, end, &rule->within) == end
                   ? KEEL_OK
                   : keel_fail(err, KEEL_EINVAL, "'within' takes whole seconds, not '%s'", value);
    }
    if (which == EXAMPLE) {
        KEEL_PUSH(rule->examples, keel_format("%s", value));
        return KEEL_OK;
    }
    char **text = which == SAYS ? &rule->says : which == ADVICE ? &rule->advice : &rule->causes;
    char *joined = keel_format("%s%s%s", *text ? *text : "", *text ? " " : "", value);
    free(*text);
    *text = keel_printable(joined, strlen(joined));
    free(joined);
    return KEEL_OK;
}

static int read_line(struct parser *parser, char *rest, struct keel_error *err)
{
    for (size_t length = strlen(rest); length > 0 && strchr(BLANKS, rest[length - 1]);)
        rest[--length] = '\0';
    const char *key = next_word(&rest);
    if (!*key || *key == '#')
        return KEEL_OK;
    if (!parser->versioned) {
        parser->versioned = true;
        if (strcasecmp(key, "keel-rules") != 0)
            return keel_fail(err, KEEL_EINVAL, HOW_TO_START);
        if (strcmp(rest, FORMAT_VERSION) != 0)
            return keel_fail(err, KEEL_EINVAL, "rule format '%s': this Keel reads format " FORMAT_VERSION,
                             rest);
        return KEEL_OK;
    }
    if (strcasecmp(key, "from") == 0) {
        parser->from = rest;
        return KEEL_OK;
    }
    int role = keel_name_index(keel_role_names, ROLE_COUNT, key);
    return role == KEEL_NONE ? read_property(parser, key, rest, err)
                             : read_heading(parser, (enum keel_role)role, rest, err);
}

int keel_rules_add_text(struct keel_rules *rules, const char *name, char *text, bool users,
                        struct keel_error *err)
{
    struct parser parser = {.rules = rules, .users = users};
    struct keel_error why;
    int rc = KEEL_OK, number = 0;
    for (char *next; *text && rc == KEEL_OK; text = next, number++) {
        char *stop = text + strcspn(text, "\r\n");
        next = stop + (*stop != '\0') + (stop[0] == '\r' && stop[1] == '\n');
        *stop = '\0';
        rc = read_line(&parser, text, &why);
    }
    if (rc != KEEL_OK || (rc = end_rule(&parser, &why)) != KEEL_OK)
        return keel_fail(err, rc, "%s:%d: %s", name, number, why.text);
    return parser.versioned ? KEEL_OK : keel_fail(err, KEEL_EINVAL, "%s is empty: " HOW_TO_START, name);
}

int keel_rules_add_builtin(struct keel_rules *rules, struct keel_error *err)
{
    int rc = KEEL_OK;
    for (const struct keel_embedded *file = keel_embedded_rules; file->name && rc == KEEL_OK; file++) {
        char *text = keel_format("%s", (const char *)file->text);
        rc = keel_rules_add_text(rules, file->name, text, false, err);
        free(text);
    }
    return rc;
}

void keel_rules_free(struct keel_rules *rules)
{
    KEEL_EACH (rule, rules->all) {
        KEEL_EACH (example, rule->examples)
            free(*example);
        void *owned[] = {rule->id, rule->says, rule->advice, rule->from, rule->causes, rule->examples.at};
        for (size_t i = 0; i < KEEL_COUNT_OF(owned); i++)
            free(owned[i]);
        keel_patterns_free(&rule->takes);
    }
    KEEL_EACH (ignore, rules->ignores) {
        KEEL_EACH (word, ignore->words)
            free(*word);
        free(ignore->words.at);
    }
    free(rules->all.at);
    free(rules->ignores.at);
    keel_patterns_free(&rules->patterns);
    keel_patterns_free(&rules->topics);
    keel_map_free(&rules->by_id);
}

static bool lists(const char *list, const char *word)
{
    size_t length = strlen(word);
    for (const char *at = list; (at = strstr(at, word)); at += length)
        if ((at == list || at[-1] == ' ') && (at[length] == ' ' || at[length] == '\0'))
            return true;
    return false;
}

bool keel_rule_causes(const struct keel_rules *rules, const struct keel_rule *rule,
                      const struct keel_rule *effect)
{
    const char *list = rule->causes ? rule->causes : keel_rules_of_class(rules, rule->class)->causes;
    if (rule->role == ROLE_GUESS && !rule->causes)
        list = keel_rules_find(rules, "guess.any")->causes;
    if (!list || rule == effect)
        return false;
    bool other_class = rule->class != effect->class || rule->class == CLASS_UNKNOWN;
    return lists(list, effect->id) || (other_class && lists(list, keel_class_names[effect->class]));
}

enum { TRIGRAMS = 4096 };

static size_t trigram_at(const char *at)
{
    return (size_t)((at[0] & 31) * 997 + (at[1] & 31) * 33 + (at[2] & 31)) % TRIGRAMS;
}

const struct keel_rule *keel_rules_topic(const struct keel_rules *rules, const struct keel_line *line)
{
    const struct keel_rule *found = NULL;
    bool present[TRIGRAMS] = {0}; /* rules out most patterns at once */
    for (const char *at = line->start; line->end - at >= 3; at++)
        present[trigram_at(at)] = true;
    KEEL_EACH (pattern, rules->topics) {
        const struct keel_rule *rule = &rules->all.at[pattern->rule];
        struct keel_span anchor = pattern->anchor;
        if ((!found || rule->users > found->users) && present[trigram_at(anchor.at)] &&
            present[trigram_at(anchor.at + anchor.length - 3)] && keel_pattern_match(pattern, line, NULL))
            found = rule;
    }
    return found;
}

bool keel_rules_ignore(const struct keel_rules *rules, const struct keel_line *line)
{
    KEEL_EACH (ignore, rules->ignores) {
        size_t found = 0;
        KEEL_EACH (word, ignore->words)
            found += memmem(line->start, (size_t)(line->end - line->start), *word, strlen(*word)) != NULL;
        if (found == ignore->words.count)
            return true;
    }
    return false;
}
