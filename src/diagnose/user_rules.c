/* Files that users write: rules and ignore-lists, in Keel's formats or in FaultDiag's JSON. */
#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/util.h"
#include "diagnose/rules.h"
#include "diagnose/stream.h"

#define LARGEST_FILE (16 * KEEL_MIB)

static int load_text(const char *path, char **text, struct keel_error *err)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return keel_fail(err, KEEL_ESYS, "cannot read %s: %s", path, strerror(errno));
    struct keel_file_stream file;
    struct keel_utf16_stream decoder;
    keel_file_stream_open(&file, fd, NULL);
    struct keel_stream *stream = keel_stream_decode(&file.stream, &decoder);
    size_t length;
    char *loaded = keel_stream_slurp(stream, LARGEST_FILE, &length);
    close(fd);
    const char *problem = stream->failure[0]         ? stream->failure
                          : strlen(loaded) != length ? "it is not text"
                                                     : NULL;
    if (problem) {
        free(loaded);
        return keel_fail(err, KEEL_EINVAL, "cannot read %s: %s", path, problem);
    }
    /* As is done to the logs, or a pattern that was copied from one would never match. */
    *keel_make_plain(loaded, loaded + length) = '\0';
    *text = loaded;
    return KEEL_OK;
}

static int parse_json(const char *path, const char *text, json_t **root, struct keel_error *err)
{
    json_error_t why;
    if (!(*root = json_loads(text, JSON_REJECT_DUPLICATES, &why)))
        return keel_fail(err, KEEL_EINVAL, "%s:%d: not valid JSON: %s", path, why.line, why.text);
    return KEEL_OK;
}

static bool is_list_of_texts(const json_t *list)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_string_length(json_array_get(list, i)) == 0)
            return false;
    return json_array_size(list) > 0;
}

/* Append a string, or each string of a list, to *text. */
static void append_texts(char **text, const json_t *value)
{
    for (size_t i = 0; i < json_array_size(value); i++)
        append_texts(text, json_array_get(value, i));
    if (json_string_length(value) == 0)
        return;
    char *joined = keel_format("%s%s%s", *text ? *text : "", *text ? " " : "", json_string_value(value));
    for (char *line_end = joined; (line_end = strpbrk(line_end, "\r\n"));)
        *line_end = ' ';
    free(*text);
    *text = keel_printable(joined, strlen(joined));
    free(joined);
}

static char *attribute(const json_t *entity, const char *english, const char *chinese)
{
    char *text = NULL;
    append_texts(&text, json_object_get(entity, english));
    if (!text)
        append_texts(&text, json_object_get(entity, chinese));
    return text;
}

/* FaultDiag's list of texts means: all of them, in this order. */
static int add_keywords(struct keel_rules *rules, const json_t *keywords, struct keel_error *err)
{
    if (!is_list_of_texts(keywords))
        return keel_fail(err, KEEL_EINVAL, "\"regex.in\" must be a list of texts, or a list of such lists");
    KEEL_LIST(char) source = {0};
    for (size_t i = 0; i < json_array_size(keywords); i++) {
        if (i > 0)
            KEEL_PUSH(source, '*');
        for (const char *c = json_string_value(json_array_get(keywords, i)); *c; c++) {
            if (strchr("\\*{}|^$", *c))
                KEEL_PUSH(source, '\\');
            KEEL_PUSH(source, *c);
        }
    }
    KEEL_PUSH(source, '\0');
    int rc = keel_patterns_add(&rules->patterns, source.at, false, (int32_t)rules->all.count - 1, err);
    free(source.at);
    return rc;
}

static void describe_entity(struct keel_rule *rule, const json_t *entity)
{
    const char *class = json_string_value(json_object_get(entity, "attribute.class"));
    const char *sources = json_string_value(json_object_get(entity, "source_file"));
    const json_t *effects = json_object_get(entity, "rule");
    int known = class ? keel_name_index(keel_class_names, CLASS_COUNT, class) : KEEL_NONE;
    rule->class = known > CLASS_NONE ? (enum keel_class)known : CLASS_UNKNOWN;
    rule->users = rule->firm = true;
    rule->system = sources && !strstr(sources, "TrainLog") && !strstr(sources, "CANN_") &&
                   (strstr(sources, "OS") || strstr(sources, "NPU_") || strstr(sources, "DL"));
    rule->says = attribute(entity, "attribute.cause_en", "attribute.cause_zh");
    rule->advice = attribute(entity, "attribute.suggestion_en", "attribute.suggestion_zh");
    rule->causes = keel_format("unknown collective-timeout link-setup");
    for (size_t i = 0; i < json_array_size(effects); i++)
        append_texts(&rule->causes, json_object_get(json_array_get(effects, i), "dst_code"));
}

static int add_entity(struct keel_rules *rules, const char *code, const json_t *entity,
                      struct keel_error *err)
{
    const json_t *keywords = json_object_get(entity, "regex.in");
    int rc = keel_rules_begin(rules, code, ROLE_CAUSE, err);
    if (rc != KEEL_OK)
        return rc;
    describe_entity(&rules->all.at[rules->all.count - 1], entity);
    if (!json_is_array(json_array_get(keywords, 0)))
        return add_keywords(rules, keywords, err);
    for (size_t i = 0; i < json_array_size(keywords) && rc == KEEL_OK; i++)
        rc = add_keywords(rules, json_array_get(keywords, i), err);
    return rc;
}

static int add_entities(struct keel_rules *rules, const char *path, json_t *root, struct keel_error *err)
{
    struct keel_error why;
    if (!json_is_object(root))
        return keel_fail(err, KEEL_EINVAL, "%s: expected an object that maps fault codes to faults", path);
    for (void *it = json_object_iter(root); it; it = json_object_iter_next(root, it))
        if (add_entity(rules, json_object_iter_key(it), json_object_iter_value(it), &why) != KEEL_OK)
            return keel_fail(err, KEEL_EINVAL, "%s: %s: %s", path, json_object_iter_key(it), why.text);
    return KEEL_OK;
}

int keel_rules_add_file(struct keel_rules *rules, const char *path, struct keel_error *err)
{
    char *text;
    json_t *root = NULL;
    int rc = load_text(path, &text, err);
    if (rc != KEEL_OK)
        return rc;
    char first = text[strspn(text, " \t\r\n")];
    if (first != '{' && first != '[')
        rc = keel_rules_add_text(rules, path, text, true, err);
    else if ((rc = parse_json(path, text, &root, err)) == KEEL_OK)
        rc = add_entities(rules, path, root, err);
    json_decref(root);
    free(text);
    return rc;
}

static int add_blacklist(struct keel_rules *rules, const char *path, const json_t *root,
                         struct keel_error *err)
{
    const json_t *lists = json_object_get(root, "blacklist");
    if (!json_is_array(lists))
        return keel_fail(err, KEEL_EINVAL, "%s: expected {\"blacklist\": [[\"word\", ...], ...]}", path);
    for (size_t i = 0; i < json_array_size(lists); i++) {
        const json_t *words = json_array_get(lists, i);
        struct keel_ignore ignore = {0};
        if (!is_list_of_texts(words))
            return keel_fail(err, KEEL_EINVAL, "%s: entry %zu is not a list of words", path, i + 1);
        for (size_t w = 0; w < json_array_size(words); w++)
            KEEL_PUSH(ignore.words, keel_format("%s", json_string_value(json_array_get(words, w))));
        KEEL_PUSH(rules->ignores, ignore);
    }
    return KEEL_OK;
}

static void add_ignored_lines(struct keel_rules *rules, char *text)
{
    for (char *line; (line = strsep(&text, "\r\n"));) {
        line += strspn(line, " \t");
        int length = (int)strlen(line);
        while (length > 0 && (line[length - 1] == ' ' || line[length - 1] == '\t'))
            length--;
        if (length == 0 || *line == '#')
            continue;
        struct keel_ignore ignore = {0};
        KEEL_PUSH(ignore.words, keel_format("%.*s", length, line));
        KEEL_PUSH(rules->ignores, ignore);
    }
}

int keel_rules_add_ignores(struct keel_rules *rules, const char *path, struct keel_error *err)
{
    char *text;
    json_t *root = NULL;
    int rc = load_text(path, &text, err);
    if (rc != KEEL_OK)
        return rc;
    if (text[strspn(text, " \t\r\n")] != '{' && !strstr(text, "\"blacklist\""))
        add_ignored_lines(rules, text);
    else if ((rc = parse_json(path, text, &root, err)) == KEEL_OK)
        rc = add_blacklist(rules, path, root, err);
    json_decref(root);
    free(text);
    return rc;
}
