/* What a member proves itself with, and how it judges the proof of others. */
#pragma once

#include <openssl/ssl.h>

#include "base/settings.h"

#define KEEL_SAME_JOB_ADVICE "check that all nodes have the same --rdzv-id and ports"

enum { KEEL_KEY_SIZE = 32, KEEL_WHY_SIZE = 768 };

/* ---- token.c ---- */

/* Derive the job's key from KEEL_TOKEN or else the token file, which is made if it is missing. `source`
 * gets the name of the one that was used. */
int keel_token_key(const char *file, const char *binding, unsigned char key[KEEL_KEY_SIZE],
                   char source[KEEL_WHY_SIZE / 2], struct keel_error *err);

/* ---- certificates.c ---- */

typedef STACK_OF(X509) keel_certificates;
typedef STACK_OF(X509_CRL) keel_revocations;

/* The first moment at which something that was loaded stops being valid. */
struct keel_expiry {
    int64_t seconds;             /* from now, for any certificate or revocation list */
    char warning[KEEL_WHY_SIZE]; /* "" unless a certificate's is less than warn_ahead_ns away */
};

/* *lists is NULL if `file` is "". */
int keel_revocations_load(const char *file, keel_revocations **lists, struct keel_error *err);
void keel_revocations_free(keel_revocations *lists);
bool keel_revocations_hit(keel_revocations *lists, keel_certificates *chain);

/* Give the context its certificate, key and authorities, and check that peers would accept them. */
int keel_certificates_load(SSL_CTX *context, const struct keel_tls_options *files, keel_revocations *lists,
                           struct keel_expiry *expiry, struct keel_error *err);

/* ---- credentials.c ---- */

struct keel_credentials;

int keel_credentials_create(const struct keel_tls_options *options, const char *binding,
                            struct keel_credentials **credentials, struct keel_error *err);
void keel_credentials_destroy(struct keel_credentials *credentials);

/* Read the certificate files again; if they will not do, the last good ones stay in use. Gives what the
 * user should hear, or "", and returns how long until the next check. */
int64_t keel_credentials_check(struct keel_credentials *credentials, char warning[KEEL_WHY_SIZE]);

/* One end of a connection, or NULL if memory is short. It does not own fd. */
SSL *keel_credentials_session(struct keel_credentials *credentials, int fd, bool calling);

/* Whether the peer of a finished handshake showed the key, or a certificate that is not revoked by now. */
bool keel_credentials_admit(const struct keel_credentials *credentials, SSL *session);

/* Why the session failed with SSL_ERROR_SSL just now, and what to check. */
void keel_credentials_explain(const struct keel_credentials *credentials, SSL *session,
                              char why[KEEL_WHY_SIZE]);
