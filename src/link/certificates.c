/* The certificate files: reading them, and finding what a peer would refuse before any peer does. */
#include "link/credentials.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <string.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/util.h"

static const char *openssl_reason(void)
{
    const char *reason = ERR_reason_error_string(ERR_peek_last_error());
    return reason ? reason : "no reason given";
}

/* OpenSSL would otherwise ask on the terminal. */
static int no_passphrase(char *buffer, int size, int writing, void *asked)
{
    (void)buffer, (void)size, (void)writing;
    *(bool *)asked = true;
    return -1;
}

static int open_file(const char *flag, const char *path, FILE **file, struct keel_error *err)
{
    ERR_clear_error();
    struct stat status;
    errno = EISDIR;
    *file = stat(path, &status) == 0 && !S_ISDIR(status.st_mode) ? fopen(path, "re") : NULL;
    return *file ? KEEL_OK
                 : keel_fail(err, KEEL_EINVAL, "cannot read %s %s: %s", flag, path, strerror(errno));
}

/* Whether the last read stopped at the end of the file rather than at a damaged item. */
static int check_end(const char *flag, const char *path, int count, const char *wanted,
                     struct keel_error *err)
{
    if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE)
        return keel_fail(err, KEEL_EINVAL, "%s %s is damaged: %s", flag, path, openssl_reason());
    ERR_clear_error();
    if (count <= 0)
        return keel_fail(err, KEEL_EINVAL, "%s %s holds no %s in PEM, the text format with -----BEGIN lines",
                         flag, path, wanted);
    return KEEL_OK;
}

/* The caller frees *list even after a failure. */
static int read_certificates(const char *flag, const char *path, keel_certificates **list,
                             struct keel_error *err)
{
    FILE *file;
    bool asked;
    int rc = open_file(flag, path, &file, err);
    if (rc != KEEL_OK)
        return rc;
    *list = sk_X509_new_null();
    for (X509 *next; (next = PEM_read_X509_AUX(file, NULL, no_passphrase, &asked));)
        if (sk_X509_push(*list, next) <= 0)
            X509_free(next);
    fclose(file);
    return check_end(flag, path, sk_X509_num(*list), "certificate", err);
}

int keel_revocations_load(const char *path, keel_revocations **lists, struct keel_error *err)
{
    FILE *file;
    bool asked;
    *lists = NULL;
    int rc = *path ? open_file("--tls-crl", path, &file, err) : KEEL_OK;
    if (rc != KEEL_OK || !*path)
        return rc;
    keel_revocations *found = sk_X509_CRL_new_null();
    for (X509_CRL *next; (next = PEM_read_X509_CRL(file, NULL, no_passphrase, &asked));)
        if (sk_X509_CRL_push(found, next) <= 0)
            X509_CRL_free(next);
    fclose(file);
    rc = check_end("--tls-crl", path, sk_X509_CRL_num(found), "revocation list", err);
    if (rc == KEEL_OK)
        *lists = found;
    else
        keel_revocations_free(found);
    return rc;
}

void keel_revocations_free(keel_revocations *lists)
{
    sk_X509_CRL_pop_free(lists, X509_CRL_free);
}

bool keel_revocations_hit(keel_revocations *lists, keel_certificates *chain)
{
    X509_REVOKED *entry;
    for (int list = 0; list < sk_X509_CRL_num(lists); list++)
        for (int i = 0; i < sk_X509_num(chain); i++)
            if (X509_CRL_get0_by_cert(sk_X509_CRL_value(lists, list), &entry, sk_X509_value(chain, i)) == 1)
                return true;
    return false;
}

/* A node's own issuer must have a list. Those above it count if they have one. */
static int excuse_upper_lists(int valid, X509_STORE_CTX *check)
{
    if (valid || X509_STORE_CTX_get_error(check) != X509_V_ERR_UNABLE_TO_GET_CRL ||
        X509_STORE_CTX_get_error_depth(check) == 0)
        return valid;
    X509_STORE_CTX_set_error(check, X509_V_OK);
    return 1;
}

static int load_authorities(SSL_CTX *context, const char *path, keel_revocations *lists,
                            struct keel_error *err)
{
    X509_STORE *store = SSL_CTX_get_cert_store(context);
    keel_certificates *authorities = NULL;
    int rc = read_certificates("--tls-ca", path, &authorities, err);
    for (int i = 0; rc == KEEL_OK && i < sk_X509_num(authorities); i++)
        if (!X509_STORE_add_cert(store, sk_X509_value(authorities, i)))
            rc = keel_fail_nomem(err);
    for (int i = 0; rc == KEEL_OK && i < sk_X509_CRL_num(lists); i++)
        if (!X509_STORE_add_crl(store, sk_X509_CRL_value(lists, i)))
            rc = keel_fail_nomem(err);
    sk_X509_pop_free(authorities, X509_free);
    X509_STORE_set_flags(store, X509_V_FLAG_PARTIAL_CHAIN |
                                    (lists ? X509_V_FLAG_CRL_CHECK | X509_V_FLAG_CRL_CHECK_ALL : 0));
    X509_STORE_set_verify_cb(store, excuse_upper_lists);
    return rc;
}

/* Takes the node's own certificate off the front of the chain. */
static int load_identity(SSL_CTX *context, const struct keel_tls_options *files, keel_certificates *chain,
                         struct keel_error *err)
{
    FILE *file;
    bool locked = false;
    int rc = open_file("--tls-key", files->key, &file, err);
    if (rc != KEEL_OK)
        return rc;
    EVP_PKEY *key = PEM_read_PrivateKey(file, NULL, no_passphrase, &locked);
    fclose(file);
    X509 *own = sk_X509_shift(chain);
    if (!key)
        rc = keel_fail(err, KEEL_EINVAL, "--tls-key %s %s", files->key,
                       locked ? "needs a passphrase; remove it with `openssl pkey`"
                              : "holds no private key in PEM, the text format with -----BEGIN lines");
    else if (X509_check_private_key(own, key) != 1)
        rc = keel_fail(err, KEEL_EINVAL, "--tls-key %s is not the key of the first certificate in %s",
                       files->key, files->certificate);
    else if (SSL_CTX_use_cert_and_key(context, own, key, chain, 1) != 1)
        rc =
            keel_fail(err, KEEL_EINVAL, "cannot use --tls-cert %s: %s", files->certificate, openssl_reason());
    X509_free(own);
    EVP_PKEY_free(key);
    return rc;
}

static const char *format_time(const ASN1_TIME *time, char text[32])
{
    struct tm parts = {0};
    ASN1_TIME_to_tm(time, &parts);
    strftime(text, 32, "%Y-%m-%d %H:%M:%S UTC", &parts);
    return text;
}

static int64_t seconds_until(const ASN1_TIME *time)
{
    int days, seconds;
    return time && ASN1_TIME_diff(&days, &seconds, NULL, time) ? days * INT64_C(86400) + seconds : INT64_MAX;
}

static const char *name_certificate(const struct keel_tls_options *files, int depth, char text[400])
{
    if (depth == 0)
        snprintf(text, 400, "the certificate in %s", files->certificate);
    else
        snprintf(text, 400, "an authority's certificate in %s or %s", files->authority, files->certificate);
    return text;
}

static int refuse_own(X509_STORE_CTX *check, const struct keel_tls_options *files, struct keel_error *err)
{
    char which[400], when[32];
    X509 *culprit = X509_STORE_CTX_get_current_cert(check);
    int cause = X509_STORE_CTX_get_error(check);
    const char *reason = X509_verify_cert_error_string(cause);
    name_certificate(files, X509_STORE_CTX_get_error_depth(check), which);
    switch (cause) {
    case X509_V_ERR_CERT_HAS_EXPIRED:
        return keel_fail(err, KEEL_EINVAL, "%s expired on %s", which,
                         format_time(X509_get0_notAfter(culprit), when));
    case X509_V_ERR_CERT_NOT_YET_VALID:
        return keel_fail(err, KEEL_EINVAL, "%s is not valid before %s; check this machine's clock", which,
                         format_time(X509_get0_notBefore(culprit), when));
    case X509_V_ERR_CERT_REVOKED:
        return keel_fail(err, KEEL_EINVAL, "%s is revoked by %s", which, files->revocations);
    case X509_V_ERR_UNABLE_TO_GET_CRL:
    case X509_V_ERR_CRL_HAS_EXPIRED:
    case X509_V_ERR_CRL_NOT_YET_VALID:
    case X509_V_ERR_CRL_SIGNATURE_FAILURE:
        return keel_fail(err, KEEL_EINVAL, "--tls-crl %s has no valid list from the issuer of %s: %s",
                         files->revocations, which, reason);
    case X509_V_ERR_INVALID_PURPOSE:
        return keel_fail(err, KEEL_EINVAL, "%s must allow both serverAuth and clientAuth", which);
    default:
        return keel_fail(err, KEEL_EINVAL, "%s is not from an authority in %s: %s", which, files->authority,
                         reason);
    }
}

static void find_expiry(keel_certificates *chain, const struct keel_tls_options *files,
                        struct keel_expiry *expiry)
{
    *expiry = (struct keel_expiry){.seconds = INT64_MAX};
    for (int depth = 0; depth < sk_X509_num(chain); depth++) {
        char which[400], when[32];
        const ASN1_TIME *end = X509_get0_notAfter(sk_X509_value(chain, depth));
        int64_t left = seconds_until(end);
        if (left < expiry->seconds && left <= files->warn_ahead_ns / KEEL_SECOND)
            snprintf(expiry->warning, sizeof expiry->warning, "%s expires on %s; put a new one in its place",
                     name_certificate(files, depth, which), format_time(end, when));
        expiry->seconds = KEEL_LESSER(expiry->seconds, left);
    }
}

static int verify_own(SSL_CTX *context, const struct keel_tls_options *files, keel_certificates *chain,
                      int purpose, struct keel_expiry *expiry, struct keel_error *err)
{
    int rc = KEEL_OK;
    X509_STORE_CTX *check = X509_STORE_CTX_new();
    if (!check ||
        !X509_STORE_CTX_init(check, SSL_CTX_get_cert_store(context), SSL_CTX_get0_certificate(context),
                             chain) ||
        !X509_STORE_CTX_set_purpose(check, purpose))
        rc = keel_fail_nomem(err);
    else if (X509_verify_cert(check) != 1)
        rc = refuse_own(check, files, err);
    else
        find_expiry(X509_STORE_CTX_get0_chain(check), files, expiry);
    X509_STORE_CTX_free(check);
    return rc;
}

int keel_certificates_load(SSL_CTX *context, const struct keel_tls_options *files, keel_revocations *lists,
                           struct keel_expiry *expiry, struct keel_error *err)
{
    keel_certificates *chain = NULL;
    int rc = read_certificates("--tls-cert", files->certificate, &chain, err);
    if (rc == KEEL_OK)
        rc = load_identity(context, files, chain, err);
    if (rc == KEEL_OK)
        rc = load_authorities(context, files->authority, lists, err);
    if (rc == KEEL_OK)
        rc = verify_own(context, files, chain, X509_PURPOSE_SSL_SERVER, expiry, err);
    if (rc == KEEL_OK)
        rc = verify_own(context, files, chain, X509_PURPOSE_SSL_CLIENT, expiry, err);
    for (int i = 0; rc == KEEL_OK && i < sk_X509_CRL_num(lists); i++) {
        int64_t left = seconds_until(X509_CRL_get0_nextUpdate(sk_X509_CRL_value(lists, i)));
        expiry->seconds = KEEL_LESSER(expiry->seconds, left);
    }
    sk_X509_pop_free(chain, X509_free);
    return rc;
}
