/* TLS 1.3 in one of two modes, with no way from one to the other: mutual certificates, or an external
 * pre-shared key with an ephemeral key exchange. */
#include "link/credentials.h"

#include <openssl/err.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/util.h"

/* A pre-shared key is tied to one hash. */
#define SUITES "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256"
#define FIRST_SUITE_ID "\x13\x01"
#define SAME_MODE "give --tls-cert on all nodes or on none"
#define LAST_MINUTE (60 * KEEL_SECOND)

struct keel_credentials {
    SSL_CTX *context;
    bool certified;

    unsigned char key[KEEL_KEY_SIZE];
    unsigned char key_name[SHA256_DIGEST_LENGTH]; /* public; tells another job from a wrong token */
    char key_source[KEEL_WHY_SIZE / 2];

    struct keel_tls_options files;
    keel_revocations *revocations; /* the newest that could be read, maybe newer than the context's */
    int64_t valid_until, warned_at;
    char last_warning[KEEL_WHY_SIZE];
};

/* OpenSSL treats a pre-shared key as a resumed session, which must be of the same scope. */
static const unsigned char session_scope[] = "keel";

/* A session's application data points at one of these once the caller has offered a key. */
static char offered_our_key, offered_other_key;

static struct keel_credentials *credentials_of(SSL *session)
{
    return SSL_CTX_get_app_data(SSL_get_SSL_CTX(session));
}

static SSL_SESSION *wrap_key(SSL *session)
{
    SSL_SESSION *key = SSL_SESSION_new();
    const SSL_CIPHER *suite = SSL_CIPHER_find(session, (const unsigned char *)FIRST_SUITE_ID);
    if (key && suite && SSL_SESSION_set1_master_key(key, credentials_of(session)->key, KEEL_KEY_SIZE) &&
        SSL_SESSION_set1_id_context(key, session_scope, sizeof session_scope) &&
        SSL_SESSION_set_cipher(key, suite) && SSL_SESSION_set_protocol_version(key, TLS1_3_VERSION))
        return key;
    SSL_SESSION_free(key);
    return NULL;
}

static int offer_key(SSL *session, const EVP_MD *hash, const unsigned char **name, size_t *size,
                     SSL_SESSION **key)
{
    (void)hash;
    *name = credentials_of(session)->key_name;
    *size = SHA256_DIGEST_LENGTH;
    *key = wrap_key(session);
    return *key != NULL;
}

static int find_key(SSL *session, const unsigned char *name, size_t size, SSL_SESSION **key)
{
    const struct keel_credentials *credentials = credentials_of(session);
    bool ours = !credentials->certified && size == SHA256_DIGEST_LENGTH &&
                memcmp(name, credentials->key_name, size) == 0;
    SSL_set_app_data(session, ours ? &offered_our_key : &offered_other_key);
    *key = ours ? wrap_key(session) : NULL;
    return 1;
}

/* It trusts no authority yet, so in the mode with a key no certificate gets a peer in. */
static int new_context(struct keel_credentials *credentials, SSL_CTX **made, struct keel_error *err)
{
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    if (!context || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(context, SUITES) || !SSL_CTX_set_num_tickets(context, 0) ||
        !SSL_CTX_set_session_id_context(context, session_scope, sizeof session_scope) ||
        !SSL_CTX_set_app_data(context, credentials)) {
        SSL_CTX_free(context);
        return keel_fail(err, KEEL_ESYS, "OpenSSL cannot provide TLS 1.3");
    }
    SSL_CTX_set_options(context, SSL_OP_NO_TICKET | SSL_OP_IGNORE_UNEXPECTED_EOF);
    SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                  SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_NO_AUTO_CHAIN);
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
    SSL_CTX_set_psk_find_session_callback(context, find_key);
    if (!credentials->certified)
        SSL_CTX_set_psk_use_session_callback(context, offer_key);
    *made = context;
    return KEEL_OK;
}

static int load_key(struct keel_credentials *credentials, const char *file, const char *binding,
                    struct keel_error *err)
{
    SHA256((const unsigned char *)binding, strlen(binding), credentials->key_name);
    int rc = keel_token_key(file, binding, credentials->key, credentials->key_source, err);
    return rc == KEEL_OK ? new_context(credentials, &credentials->context, err) : rc;
}

static int load_certificates(struct keel_credentials *credentials, struct keel_expiry *expiry,
                             struct keel_error *err)
{
    SSL_CTX *context = NULL;
    keel_revocations *lists;
    int rc = keel_revocations_load(credentials->files.revocations, &lists, err);
    if (rc != KEEL_OK)
        return rc;
    keel_revocations_free(credentials->revocations);
    credentials->revocations = lists;
    rc = new_context(credentials, &context, err);
    if (rc == KEEL_OK)
        rc = keel_certificates_load(context, &credentials->files, lists, expiry, err);
    SSL_CTX_free(rc == KEEL_OK ? credentials->context : context);
    if (rc != KEEL_OK)
        return rc;
    credentials->context = context;
    credentials->valid_until = keel_now() + KEEL_LESSER(expiry->seconds, INT32_MAX) * KEEL_SECOND;
    return KEEL_OK;
}

static int copy_names(struct keel_tls_options *copy, const struct keel_tls_options *options,
                      struct keel_error *err)
{
    *copy = *options;
    copy->certificate = strdup(options->certificate);
    copy->key = strdup(options->key);
    copy->authority = strdup(options->authority);
    copy->revocations = strdup(options->revocations);
    copy->token_file = NULL;
    return copy->certificate && copy->key && copy->authority && copy->revocations ? KEEL_OK
                                                                                  : keel_fail_nomem(err);
}

int keel_credentials_create(const struct keel_tls_options *options, const char *binding,
                            struct keel_credentials **made, struct keel_error *err)
{
    struct keel_expiry expiry;
    struct keel_credentials *credentials = calloc(1, sizeof *credentials);
    if (!credentials)
        return keel_fail_nomem(err);
    credentials->certified = *options->certificate != '\0';
    int rc = credentials->certified ? copy_names(&credentials->files, options, err)
                                    : load_key(credentials, options->token_file, binding, err);
    if (rc == KEEL_OK && credentials->certified)
        rc = load_certificates(credentials, &expiry, err);
    if (rc == KEEL_OK)
        *made = credentials;
    else
        keel_credentials_destroy(credentials);
    return rc;
}

void keel_credentials_destroy(struct keel_credentials *credentials)
{
    if (!credentials)
        return;
    SSL_CTX_free(credentials->context);
    keel_revocations_free(credentials->revocations);
    free(credentials->files.certificate);
    free(credentials->files.key);
    free(credentials->files.authority);
    free(credentials->files.revocations);
    OPENSSL_cleanse(credentials, sizeof *credentials);
    free(credentials);
}

int64_t keel_credentials_check(struct keel_credentials *credentials, char warning[KEEL_WHY_SIZE])
{
    struct keel_expiry expiry = {0};
    struct keel_error err;
    warning[0] = '\0';
    if (!credentials->certified)
        return KEEL_NEVER;
    if (load_certificates(credentials, &expiry, &err) != KEEL_OK)
        snprintf(expiry.warning, KEEL_WHY_SIZE, "%.600s; the files as last loaded stay in use", err.text);
    int64_t now = keel_now(), period = credentials->files.check_period_ns;
    if (now - credentials->warned_at >= period / 2 ||
        strcmp(expiry.warning, credentials->last_warning) != 0) {
        memcpy(credentials->last_warning, expiry.warning, KEEL_WHY_SIZE);
        memcpy(warning, expiry.warning, KEEL_WHY_SIZE);
        credentials->warned_at = now;
    }
    /* What was loaded may run out within the period, while its successor is on the disk already. */
    return KEEL_LESSER(period, KEEL_GREATER(credentials->valid_until - now - LAST_MINUTE, LAST_MINUTE));
}

SSL *keel_credentials_session(struct keel_credentials *credentials, int fd, bool calling)
{
    SSL *session = SSL_new(credentials->context);
    if (!session || !SSL_set_fd(session, fd)) {
        SSL_free(session);
        return NULL;
    }
    if (calling)
        SSL_set_connect_state(session);
    else
        SSL_set_accept_state(session);
    return session;
}

bool keel_credentials_admit(const struct keel_credentials *credentials, SSL *session)
{
    if (!credentials->certified)
        return SSL_session_reused(session);
    keel_certificates *chain = SSL_get0_verified_chain(session);
    return chain && SSL_get_verify_result(session) == X509_V_OK &&
           !keel_revocations_hit(credentials->revocations, chain);
}

static bool explain_key(const struct keel_credentials *credentials, SSL *session, int reason,
                        char why[KEEL_WHY_SIZE])
{
    const char *text;
    switch (reason) {
    case SSL_R_BINDER_DOES_NOT_VERIFY:
    case SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER: /* OpenSSL 3.0's answer to that */
    case SSL_R_TLSV1_ALERT_DECRYPT_ERROR:
        snprintf(
            why, KEEL_WHY_SIZE,
            "the two nodes have different tokens; this one's is from %s. Give all the same KEEL_TOKEN or "
            "token file",
            credentials->key_source);
        return true;
    case SSL_R_CERTIFICATE_VERIFY_FAILED:
        text = "it uses certificates and this node a token; " SAME_MODE;
        break;
    case SSL_R_SSLV3_ALERT_HANDSHAKE_FAILURE:
        text = "it belongs to another job; " KEEL_SAME_JOB_ADVICE;
        break;
    case SSL_R_NO_SUITABLE_SIGNATURE_ALGORITHM:
    case SSL_R_NO_SHARED_SIGNATURE_ALGORITHMS:
        text = SSL_get_app_data(session) == &offered_other_key
                   ? "it belongs to another job; " KEEL_SAME_JOB_ADVICE
                   : "it offered no token; " SAME_MODE;
        break;
    default:
        return false;
    }
    snprintf(why, KEEL_WHY_SIZE, "%s", text);
    return true;
}

static bool explain_certificates(const struct keel_credentials *credentials, SSL *session, int reason,
                                 char why[KEEL_WHY_SIZE])
{
    const struct keel_tls_options *files = &credentials->files;
    if (SSL_get_app_data(session) || reason == SSL_R_SSLV3_ALERT_HANDSHAKE_FAILURE)
        snprintf(why, KEEL_WHY_SIZE, "it uses a token and this node certificates; " SAME_MODE);
    else if (reason == SSL_R_PEER_DID_NOT_RETURN_A_CERTIFICATE)
        snprintf(why, KEEL_WHY_SIZE, "it showed no certificate");
    else if (reason == SSL_R_CERTIFICATE_VERIFY_FAILED)
        snprintf(why, KEEL_WHY_SIZE,
                 "its certificate is not accepted (%s); check its --tls-cert against %s%s%s and the clocks",
                 X509_verify_cert_error_string(SSL_get_verify_result(session)), files->authority,
                 *files->revocations ? ", " : "", files->revocations);
    else if (reason > SSL_AD_REASON_OFFSET)
        snprintf(
            why, KEEL_WHY_SIZE,
            "it does not accept this node's certificate (%s); check %s against its --tls-ca, its --tls-crl "
            "and the clocks",
            SSL_alert_desc_string_long(reason - SSL_AD_REASON_OFFSET), files->certificate);
    else
        return false;
    return true;
}

void keel_credentials_explain(const struct keel_credentials *credentials, SSL *session,
                              char why[KEEL_WHY_SIZE])
{
    unsigned long error = ERR_peek_last_error();
    int reason = ERR_GET_LIB(error) == ERR_LIB_SSL ? ERR_GET_REASON(error) : 0;
    const char *text = ERR_reason_error_string(error);
    if (!(credentials->certified ? explain_certificates : explain_key)(credentials, session, reason, why))
        snprintf(why, KEEL_WHY_SIZE, "it does not speak Keel's TLS 1.3 (%s); check the address and the port",
                 text ? text : "unknown error");
}
