/* FaultDiag's collector records each NPU's state before and after the job. A port that was down all along
 * may just be unused; one that changed failed while the job ran. */
#include "diagnose/case.h"

enum moment { BEFORE, AFTER };

struct records {
    const struct keel_case *c;
    struct keel_map kept;
};

/* With no rule, the key stands for any record of the device; with no device either, for the file. */
static uint64_t key_of(const struct records *records, enum moment moment, const struct keel_clue *clue,
                       int32_t device, const struct keel_rule *rule)
{
    uint64_t file = keel_mix((uint64_t)records->c->places[clue->source].folder, moment);
    return keel_mix(keel_mix(file, (uint64_t)device), (uintptr_t)rule);
}

static bool has(const struct records *records, enum moment moment, const struct keel_clue *clue,
                int32_t device, const struct keel_rule *rule)
{
    return keel_map_get(&records->kept, key_of(records, moment, clue, device, rule)) == true;
}

static void turn_into(const struct keel_case *c, struct keel_clue *clue, const char *id)
{
    clue->rule = keel_rules_find(c->rules, id);
    clue->time = 0; /* it was a neighbouring record's */
}

static void compare(const struct records *records, struct keel_clue *clue, enum moment moment)
{
    const struct keel_case *c = records->c;
    enum moment other = moment == BEFORE ? AFTER : BEFORE;
    int32_t device = clue->number[F_DEVICE];
    if (device == KEEL_NONE || !has(records, other, clue, KEEL_NONE, NULL) ||
        has(records, other, clue, device, clue->rule))
        return;
    if (moment == AFTER && clue->rule->role == ROLE_HINT)
        turn_into(c, clue, "npu.port-changed");
    else if (moment == BEFORE && clue->rule->role != ROLE_FACT)
        clue->standing = STANDING_OUTLIVED;
    else if (moment == BEFORE && !has(records, AFTER, clue, device, NULL))
        turn_into(c, clue, "npu.vanished");
}

void keel_compare_npu_info(struct keel_case *c)
{
    struct records records = {.c = c};
    KEEL_EACH_CLUE (clue, c) {
        const struct keel_place *place = &c->places[clue->source];
        enum moment moment = place->after_job ? AFTER : BEFORE;
        int32_t device = clue->number[F_DEVICE];
        if (!place->before_job && !place->after_job)
            continue;
        *keel_map_at(&records.kept, key_of(&records, moment, clue, device, clue->rule)) = true;
        *keel_map_at(&records.kept, key_of(&records, moment, clue, device, NULL)) = true;
        if (clue->rule->system) /* an empty file proves nothing */
            *keel_map_at(&records.kept, key_of(&records, moment, clue, KEEL_NONE, NULL)) = true;
    }
    KEEL_EACH_CLUE (clue, c) {
        const struct keel_place *place = &c->places[clue->source];
        if ((place->before_job || place->after_job) && clue->rule->inherits)
            compare(&records, clue, place->after_job ? AFTER : BEFORE);
    }
    keel_map_free(&records.kept);
}
