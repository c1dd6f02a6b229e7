/* Who gets a control link: tokens and certificates, over real TLS. */
#include "../link_ends.h"

#include <fcntl.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <sys/wait.h>

#include "link/internal.h"

static void expect_refusal_at_start(const char *text)
{
    assert_int_equal(start(&server), KEEL_EINVAL);
    assert_mentions(err.text, text);
}

static void write_file(const char *path, const char *bytes, size_t size)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    assert_int_equal(write(fd, bytes, size), size);
    close(fd);
}

#define WRITE_FILE(path, literal) write_file(path, literal, sizeof(literal) - 1)

/* ---- Tokens ---- */

static void a_wrong_token_or_job_is_refused(void **state)
{
    (void)state;
    start_both();
    setenv("KEEL_TOKEN", TOKEN "x", 1);
    assert_int_equal(start(&client), KEEL_OK);
    expect_rejection("different tokens; this one's is from KEEL_TOKEN",
                     "the two nodes have different tokens");
    setenv("KEEL_TOKEN", TOKEN, 1);
    client.binding = "other job";
    assert_int_equal(start(&client), KEEL_OK);
    expect_rejection("another job", "it belongs to another job");
    assert_null(strstr(logged(), TOKEN));
}

static void the_key_is_hkdf_of_token_and_job(void **state)
{
    (void)state;
    unsigned char key[KEEL_KEY_SIZE];
    char source[KEEL_WHY_SIZE / 2];
    assert_int_equal(keel_token_key("", "job", key, source, &err), KEEL_OK);
    /* RFC 5869 worked with Python's hmac: salt "job\0", info "keel control link". */
    assert_memory_equal(key, "\x88\xda\x47\xf0\x7c\xee\x73\x4d", 8);
}

static void a_token_file_may_come_from_any_editor(void **state)
{
    (void)state;
    static const char *const forms[] = {TOKEN, TOKEN " \t\n\n", "\xef\xbb\xbf" TOKEN "\r\n",
                                        "\"" TOKEN "\"\n", "01234567\r\n89abcdef-token"};
    assert_int_equal(start(&server), KEEL_OK);
    unsetenv("KEEL_TOKEN");
    client.tls.token_file = "mine";
    for (size_t i = 0; i < KEEL_COUNT_OF(forms); i++) {
        write_file("mine", forms[i], strlen(forms[i]));
        assert_int_equal(start(&client), KEEL_OK);
        connect_ends();
    }
}

static void a_weak_or_exposed_token_stops_the_start(void **state)
{
    (void)state;
    setenv("KEEL_TOKEN", "", 1);
    expect_refusal_at_start("KEEL_TOKEN has 0 characters and needs 16");
    unsetenv("KEEL_TOKEN");
    server.tls.token_file = "mine";
    WRITE_FILE("mine", "short\n");
    expect_refusal_at_start("mine has 5 characters");
    WRITE_FILE("mine", "\xff\xfet\0o\0k\0e\0n\0");
    expect_refusal_at_start("UTF-16");
    assert_int_equal(truncate("mine", 5000), 0);
    expect_refusal_at_start("over 4096 bytes");
    WRITE_FILE("mine", TOKEN);
    chmod("mine", 0640);
    expect_refusal_at_start("chmod 600 mine");
    if (chown("mine", geteuid() + 1, (gid_t)-1) == 0)
        expect_refusal_at_start("not to you");
    server.tls.token_file = "logs";
    expect_refusal_at_start("not a regular file");
    server.tls.token_file = "logs/token";
    chmod("logs", 0770);
    expect_refusal_at_start("chmod 700 logs");
    server.tls.token_file = "no/such/token";
    expect_refusal_at_start("cannot make no/such");
}

static void racing_agents_make_one_token(void **state)
{
    (void)state;
    enum { RACERS = 8 };
    int gate[2], keys[2];
    unsigned char key[KEEL_KEY_SIZE], other[KEEL_KEY_SIZE];
    char source[KEEL_WHY_SIZE / 2];
    unsetenv("KEEL_TOKEN");
    assert_int_equal(pipe(gate) | pipe(keys), 0);
    for (int i = 0; i < RACERS; i++)
        if (fork() == 0) {
            close(gate[1]);
            _exit(read(gate[0], key, 1) != 0 || keel_token_key("", "job", key, source, NULL) != KEEL_OK ||
                  write(keys[1], key, sizeof key) < 0);
        }
    close(gate[1]);
    for (int status; wait(&status) > 0;)
        assert_int_equal(status, 0);
    assert_int_equal(keel_token_key("", "job", key, source, &err), KEEL_OK);
    for (int i = 0; i < RACERS; i++) {
        assert_int_equal(read(keys[0], other, sizeof other), sizeof other);
        assert_memory_equal(key, other, sizeof key);
    }
    struct stat file, directory;
    assert_int_equal(stat(".keel/token", &file) | stat(".keel", &directory), 0);
    assert_true((file.st_mode & 0777) == 0600 && (directory.st_mode & 0777) == 0700);
    assert_int_equal(unlink(".keel/token") | rmdir(".keel"), 0);
}

/* ---- Certificates ---- */

struct holder {
    X509 *certificate;
    EVP_PKEY *key;
};

static struct holder holders[16];
static long holder_count;

static void save(const char *path, const char *mode, X509 *certificate, EVP_PKEY *key, X509_CRL *list)
{
    FILE *file = fopen(path, mode);
    assert_true(!certificate || PEM_write_X509(file, certificate));
    assert_true(!key || PEM_write_PrivateKey(file, key, NULL, NULL, 0, NULL, NULL));
    assert_true(!list || PEM_write_X509_CRL(file, list));
    fclose(file);
}

/* Into a file NAME that holds both certificate and key. A `usage` of NULL makes an authority. */
static struct holder *issue(const char *name, struct holder *issuer, const char *usage, int first_day,
                            int last_day)
{
    struct holder *holder = &holders[holder_count++];
    *holder = (struct holder){X509_new(), EVP_EC_gen("P-256")};
    issuer = issuer ? issuer : holder;
    X509 *made = holder->certificate;
    X509_set_version(made, X509_VERSION_3);
    ASN1_INTEGER_set(X509_get_serialNumber(made), holder_count);
    X509_NAME_add_entry_by_txt(X509_get_subject_name(made), "CN", MBSTRING_ASC, (void *)name, -1, -1, 0);
    X509_set_issuer_name(made, X509_get_subject_name(issuer->certificate));
    X509_time_adj_ex(X509_getm_notBefore(made), first_day, 0, NULL);
    X509_time_adj_ex(X509_getm_notAfter(made), last_day, 0, NULL);
    X509_set_pubkey(made, holder->key);
    X509_EXTENSION *extension = usage ? X509V3_EXT_conf_nid(NULL, NULL, NID_ext_key_usage, usage)
                                      : X509V3_EXT_conf_nid(NULL, NULL, NID_basic_constraints, "CA:TRUE");
    X509_add_ext(made, extension, -1);
    X509_EXTENSION_free(extension);
    assert_true(X509_sign(made, issuer->key, EVP_sha256()));
    save(name, "w", made, holder->key, NULL);
    return holder;
}

static struct holder *issue_node(const char *name, struct holder *issuer, int first_day, int last_day)
{
    return issue(name, issuer, "serverAuth,clientAuth", first_day, last_day);
}

static void write_list(const char *mode, struct holder *issuer, struct holder *revoked, int last_day)
{
    X509_CRL *list = X509_CRL_new();
    ASN1_TIME *time = X509_time_adj_ex(NULL, -2, 0, NULL);
    X509_CRL_set_issuer_name(list, X509_get_subject_name(issuer->certificate));
    X509_CRL_set1_lastUpdate(list, time);
    if (revoked) {
        X509_REVOKED *entry = X509_REVOKED_new();
        X509_REVOKED_set_serialNumber(entry, X509_get_serialNumber(revoked->certificate));
        X509_REVOKED_set_revocationDate(entry, time);
        X509_CRL_add0_revoked(list, entry);
    }
    X509_CRL_set1_nextUpdate(list, X509_time_adj_ex(time, last_day, 0, NULL));
    assert_true(X509_CRL_sign(list, issuer->key, EVP_sha256()));
    save("crl", mode, NULL, NULL, list);
    ASN1_TIME_free(time);
    X509_CRL_free(list);
}

static void use(struct end *end, char *identity, char *authority)
{
    end->tls.certificate = end->tls.key = identity;
    end->tls.authority = authority;
}

static void forget_holders(void)
{
    while (holder_count > 0) {
        X509_free(holders[--holder_count].certificate);
        EVP_PKEY_free(holders[holder_count].key);
    }
}

static struct holder *authority, *client_holder;

static void certify_both(void)
{
    forget_holders();
    authority = issue("ca", NULL, NULL, -9, 999);
    issue_node("server", authority, -1, 99);
    client_holder = issue_node("client", authority, -1, 99);
    use(&server, "server", "ca");
    use(&client, "client", "ca");
}

static void certificates_admit_members_of_the_same_job(void **state)
{
    (void)state;
    certify_both();
    unsetenv("KEEL_TOKEN");
    start_both();
    connect_ends();
    assert_true(server.warnings == 0 && access(".keel", F_OK) != 0);
    client.binding = "other";
    start_both();
    expect_rejection("another job, \"job\" and not \"other\"", "it belongs to another job");
}

static void neither_mode_falls_back_on_the_other(void **state)
{
    (void)state;
    certify_both();
    use(&client, "", "");
    start_both();
    expect_rejection("it uses certificates and this node a token", "it uses a token");
    use(&server, "", "");
    use(&client, "client", "ca");
    start_both();
    expect_rejection("it uses a token and this node certificates", "it offered no token");
}

static void a_foreign_or_revoked_certificate_is_refused(void **state)
{
    (void)state;
    certify_both();
    server.tls.revocations = "crl";
    write_list("w", authority, client_holder, 9);
    start_both();
    expect_rejection("certificate revoked", "its certificate is not accepted (certificate revoked)");
    issue_node("stranger", issue("both", NULL, NULL, -1, 99), -1, 99);
    save("both", "a", authority->certificate, NULL, NULL);
    use(&client, "stranger", "both");
    start_both();
    expect_rejection("unknown CA", "its certificate is not accepted (unable to get local issuer");
    use(&server, "stranger", "both");
    server.tls.revocations = "";
    use(&client, "client", "ca");
    start_both();
    expect_rejection("its certificate is not accepted", "it does not accept this node's certificate");
}

static void a_certificate_that_expires_in_mid_job_is_refused(void **state)
{
    (void)state;
    certify_both();
    start_both();
    run_one_turn(); /* the first check, which replaces the context */
    struct keel_link *older = connect_ends();
    SSL_CTX *judge = SSL_get_SSL_CTX(server.link->session);
    X509_VERIFY_PARAM_set_time(SSL_CTX_get0_param(judge), time(NULL) + 100 * 86400);
    expect_rejection("certificate expired", "its certificate is not accepted (certificate has expired)");
    say(older, "still here");
    RUN_UNTIL(server.frames == 2);
}

static void bad_files_stop_the_start(void **state)
{
    (void)state;
    certify_both();
    issue_node("old", authority, -5, -1);
    issue_node("early", authority, 1, 5);
    issue_node("foreign", issue("other", NULL, NULL, -1, 9), -1, 9);
    issue("web", authority, "serverAuth", -1, 9);
    WRITE_FILE("text", "no certificate\n");
    WRITE_FILE("cut", "-----BEGIN CERTIFICATE-----\nMIIB\n");
    save("public", "w", client_holder->certificate, NULL, NULL);
    FILE *locked = fopen("locked", "w");
    PEM_write_PrivateKey(locked, client_holder->key, EVP_aes_128_cbc(), NULL, 0, NULL, "passphrase");
    fclose(locked);
    char *cases[][4] = {
        {"missing", "server", "ca", "cannot read --tls-cert missing: No such file"},
        {"logs", "server", "ca", "cannot read --tls-cert logs: Is a directory"},
        {"server", "server", "text", "--tls-ca text holds no certificate"},
        {"cut", "server", "ca", "--tls-cert cut is damaged"},
        {"server", "client", "ca", "--tls-key client is not the key of the first certificate in server"},
        {"client", "public", "ca", "--tls-key public holds no private key"},
        {"client", "locked", "ca", "--tls-key locked needs a passphrase"},
        {"old", "old", "ca", "the certificate in old expired on 2"},
        {"early", "early", "ca", "the certificate in early is not valid before"},
        {"foreign", "foreign", "ca", "the certificate in foreign is not from an authority in ca"},
        {"web", "web", "ca", "both serverAuth and clientAuth"},
    };
    for (size_t i = 0; i < KEEL_COUNT_OF(cases); i++) {
        use(&server, cases[i][0], cases[i][2]);
        server.tls.key = cases[i][1];
        expect_refusal_at_start(cases[i][3]);
    }
    use(&server, "client", "ca");
    server.tls.revocations = "crl";
    WRITE_FILE("crl", "");
    expect_refusal_at_start("--tls-crl crl holds no revocation list");
    write_list("w", authority, NULL, -1);
    expect_refusal_at_start("CRL has expired");
    write_list("w", authority, client_holder, 9);
    expect_refusal_at_start("the certificate in client is revoked by crl");
}

static void an_intermediate_authority_serves_until_it_is_revoked(void **state)
{
    (void)state;
    certify_both();
    struct holder *middle = issue("middle", authority, NULL, -1, 99);
    issue_node("server", middle, -1, 99);
    save("server", "a", middle->certificate, NULL, NULL);
    use(&client, "server", "middle");
    server.tls.revocations = "crl";
    write_list("w", middle, NULL, 9);
    start_both();
    connect_ends();
    write_list("a", authority, middle, 9);
    expect_refusal_at_start("an authority's certificate in ca or server is revoked");
}

static void checks_warn_and_take_up_new_files(void **state)
{
    (void)state;
    certify_both();
    issue_node("server", authority, -1, 29);
    write_list("w", authority, NULL, 9);
    server.tls.revocations = "crl";
    server.tls.check_period_ns = 10 * KEEL_MS;
    start_both();
    RUN_UNTIL(server.warnings >= 2);
    assert_mentions(server.warning, "the certificate in server expires on");

    WRITE_FILE("server", "half written");
    RUN_UNTIL(strstr(server.warning, "stay in use"));
    connect_ends();

    issue_node("server", authority, -1, 99);
    write_list("w", authority, client_holder, 9);
    RUN_UNTIL(server.ends == 1 && client.ends == 1);
    assert_true(server.how == KEEL_LINK_REJECTED && strstr(server.why, "revoked"));
    server.ends = server.warnings = 0;
    expect_rejection("certificate revoked", "its certificate is not accepted (certificate revoked)");
    assert_int_equal(server.warnings, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ISOLATED(a_wrong_token_or_job_is_refused),
        ISOLATED(the_key_is_hkdf_of_token_and_job),
        ISOLATED(a_token_file_may_come_from_any_editor),
        ISOLATED(a_weak_or_exposed_token_stops_the_start),
        ISOLATED(racing_agents_make_one_token),
        ISOLATED(certificates_admit_members_of_the_same_job),
        ISOLATED(neither_mode_falls_back_on_the_other),
        ISOLATED(a_foreign_or_revoked_certificate_is_refused),
        ISOLATED(a_certificate_that_expires_in_mid_job_is_refused),
        ISOLATED(bad_files_stop_the_start),
        ISOLATED(an_intermediate_authority_serves_until_it_is_revoked),
        ISOLATED(checks_warn_and_take_up_new_files),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
