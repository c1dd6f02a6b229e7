/* Where an agent listens for the others. */
#pragma once

#include "control/view.h"
#include "link/link.h"

/* The contact's address is --local-addr, or "" if the other nodes are to find it out. */
int keel_listen_for_peers(struct keel_links *links, const struct keel_config *config,
                          struct keel_contact *contact, struct keel_error *err);

/* Of a numeric address. */
bool keel_address_is_loopback(const char *address);
