/* Finding out what is wrong with a link. The agents at its ends, and that of a third node, each open a TCP
 * connection to the ports of the two ranks. */
#pragma once

#include "watch/reach.h"

struct keel_agent;
struct keel_packet;

/* The controller's own, and the attempts that any controller has asked of this node. */
struct keel_probes {
    struct keel_probing *probings;
    struct keel_attempt *attempts;
};

/* `findings` is valid during the call. */
typedef void keel_probe_done(struct keel_agent *agent, const struct keel_findings *findings, void *context);

/* `ends` are world ranks on two nodes. `done` is called once, within two seconds or from keel_probes_stop. */
void keel_probe(struct keel_agent *agent, const int ends[2], keel_probe_done *done, void *context);

void keel_probes_on_packet(struct keel_agent *agent, const struct keel_packet *packet);
void keel_probes_stop(struct keel_agent *agent);
