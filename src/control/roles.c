/* Whom a member follows, and laying down a role of its own. */
#include "control/controller.h"

#include <stdlib.h>

struct keel_scene keel_cluster_scene(const struct keel_cluster *c)
{
    return c->committed
               ? (struct keel_scene){(const struct keel_roster *)c->shaped->data, keel_view_in(c->committed)}
               : (struct keel_scene){0};
}

void keel_campaign_drop(struct keel_cluster *c)
{
    if (c->campaign)
        keel_blob_drop(c->campaign->view);
    free(c->campaign);
    c->campaign = NULL;
}

void keel_controller_drop(struct keel_cluster *c)
{
    struct keel_controller *k = c->controller;
    if (!k)
        return;
    for (int node = 0; node < c->options.self.nodes; node++)
        free(k->peers[node].applicant);
    keel_draft_close(&k->draft);
    keel_blob_drop(k->proposal);
    keel_blob_drop(k->agreed);
    keel_recovery_destroy(k->recovery);
    keel_blob_drop(k->roster);
    free(k->holders);
    free(k->poll.places);
    free(k);
    c->controller = NULL;
}

/* Those who still follow have parts of the last checkpoint, and must not begin to wait only now. */
void keel_controller_give_up(struct keel_cluster *c)
{
    const struct keel_controller *k = c->controller;
    for (int node = 0; node < c->options.self.nodes; node++)
        if (k->peers[node].member && !k->peers[node].absence && node != keel_self(c)->node)
            keel_post(c, keel_draft_seat(&k->draft, node),
                      (struct keel_packet){.type = KEEL_PACKET_PONG, .more = true});
}

void keel_follow(struct keel_cluster *c, const struct keel_seat *leader, uint64_t term)
{
    c->leader = *leader;
    c->term = term;
    c->promised_to = leader->member;
    c->leader_absence = KEEL_PRESENT;
    c->leader_resigned = c->leader_gave_up = false;
    c->campaign_at = 0;
    c->canvasser.from = 0;
    keel_pulse_hear(&c->leader_pulse);
    keel_campaign_drop(c);
    if (leader->member == keel_self(c)->member)
        return;
    keel_controller_drop(c);
    c->stranded_ns = 0;
    c->adrift = false;
}

void keel_election_on_resignation(struct keel_cluster *c)
{
    c->leader_resigned = true;
    keel_pulse_expect(&c->leader_pulse, KEEL_TICKS_TO_LOSS);
}
