/* Finds every pattern's anchor in a block of text, in one pass. */
#pragma once

#include "diagnose/pattern.h"

/* Shared by all threads once made. The patterns must outlive it. */
struct keel_search;

/* A sample of the text to come, which may be empty, makes the search faster and changes no result. */
int keel_search_create(const struct keel_patterns *patterns, struct keel_span sample,
                       struct keel_search **search, struct keel_error *err);
void keel_search_destroy(struct keel_search *search);

/* One thread's use of a search. */
struct keel_searcher;

struct keel_searcher *keel_searcher_create(const struct keel_search *search);
void keel_searcher_destroy(struct keel_searcher *searcher);

/* Told of a pattern and of a place within its anchor. Places never go backwards. */
typedef void keel_on_hit(void *context, uint32_t pattern, const char *at);

/* Returns false if the text could not be searched in full. */
bool keel_search(struct keel_searcher *searcher, struct keel_span text, keel_on_hit *on_hit, void *context);
