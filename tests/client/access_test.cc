// TLS and tokens, in the library and in mla-client, with certificates that openssl makes.
#include "mla/decoder.h"
#include "tests/client/served.h"

namespace mla {
namespace {

using absl::StatusCode;
using testing::HasSubstr;

constexpr const char* kSecret = "s3cr3t-t0ken";

class ClientAccessTest : public Workspace {
 protected:
  void SetUp() override {
    Workspace::SetUp();
    Certify("ca", {});
    Certify("stranger", {});
    Certify("server", {"-CA", "ca.pem", "-CAkey", "ca.key", "-addext",
                       "subjectAltName=DNS:mla.test,IP:127.0.0.1"});
    Certify("caller", {"-CA", "ca.pem", "-CAkey", "ca.key"});
    WriteFile("token", kSecret + std::string("\r\nsecond\n"));
  }

  void Certify(const std::string& name, std::vector<std::string> words) const {
    words.insert(words.begin(), {"openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                                 "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=" + name,
                                 "-keyout", name + ".key", "-out", name + ".pem"});
    const Outcome outcome = Finish(Spawn(words));
    ASSERT_EQ(outcome.exit_code, 0) << outcome.err;
  }

  void Serve(const std::vector<std::string>& flags) {
    server_ = ServerProcess::Start(flags).value();
  }
  absl::Status Try(const ClientOptions& options) const {
    return Client::Connect(server_->address(), options).status();
  }
  absl::Status TryTls(const TlsOptions& tls) const { return Try({.tls = tls}); }

  std::unique_ptr<ServerProcess> server_;
};

TEST_F(ClientAccessTest, TlsChecksTheServersCaAndName) {
  Serve({"--tls-cert=server.pem", "--tls-key=server.key"});
  EXPECT_EQ(TryTls({"ca.pem"}), absl::OkStatus());
  EXPECT_EQ(TryTls({.ca_file = "ca.pem", .server_name = "mla.test"}), absl::OkStatus());
  EXPECT_THAT(TryTls({.ca_file = "ca.pem", .server_name = "other.test"}),
              FailsWith(StatusCode::kUnavailable, "for another server name"));
  EXPECT_THAT(TryTls({"stranger.pem"}), FailsWith(StatusCode::kUnavailable, "from another CA"));
  EXPECT_THAT(TryTls({}), FailsWith(StatusCode::kUnavailable, "from another CA"));
  EXPECT_THAT(Try({}), FailsWith(StatusCode::kUnavailable, "may require TLS"));
  Serve({});
  EXPECT_THAT(TryTls({"ca.pem"}), FailsWith(StatusCode::kUnavailable, "not use TLS"));
  // An empty value must not fall back to plain text.
  EXPECT_EQ(Finish(Spawn(Command(server_->address(), {"info", "--tls-ca", ""}))).exit_code, 1);
}

TEST_F(ClientAccessTest, MutualTlsAndATokenCoverEveryTransport) {
  Serve({"--tls-cert=server.pem", "--tls-key=server.key", "--tls-client-ca=ca.pem",
         "--token-file=token", "--allow-shared-memory=true"});
  EXPECT_THAT(TryTls({"ca.pem"}),
              FailsWith(StatusCode::kUnavailable, "may require a client certificate"));
  EXPECT_THAT(TryTls({"ca.pem", "stranger.pem", "stranger.key"}),
              FailsWith(StatusCode::kUnavailable, "may not trust the client certificate"));
  EXPECT_THAT(TryTls({"ca.pem", "caller.pem", "caller.key"}),
              FailsWith(StatusCode::kUnauthenticated, "no token file is set"));

  const auto call = [&](std::vector<std::string> words) {
    words.insert(words.end(), {"--tls-ca=ca.pem", "--tls-server-name=mla.test",
                               "--tls-client-cert=caller.pem", "--tls-client-key=caller.key"});
    return Finish(Spawn(Command(server_->address(), words)));
  };
  EXPECT_EQ(call({"health", "--token-file=absent"}).out, "SERVING\n");
  for (const std::string transport : {"unary", "stream", "shm"}) {
    const Outcome outcome = call(
        {"bench", "--token-file=token", "--transport=" + transport, "--kv-len=9", "--calls=1"});
    EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
  }
}

TEST_F(ClientAccessTest, ARunningClientFollowsItsTokenFile) {
  Serve({"--token-file=token"});
  WriteFile("own", "wrong");
  EXPECT_THAT(Try({.token_file = "own"}),
              FailsWith(StatusCode::kUnauthenticated, "does not accept the token"));
  WriteFile("own", "second");
  const Client client = Client::Connect(server_->address(), {.token_file = "own"}).value();
  const Decoder decoder = Decoder::Open(client).value();
  WriteFile("own", "wrong");
  EXPECT_TRUE(
      Eventually([&] { return KindOf(decoder.Create().status()) == FailureKind::kAccessDenied; }));
  EXPECT_TRUE(client.CheckHealth().value());
}

TEST_F(ClientAccessTest, ABadFileIsExplainedAndNoSecretIsRepeated) {
  const std::string key = ReadFile("caller.key");
  const std::string key_line = key.substr(key.find('\n') + 1, 64);
  WriteFile("empty", "\n");
  WriteFile("binary", kSecret + std::string("\x01"));
  const std::pair<std::vector<std::string>, const char*> cases[] = {
      {{"--token-file", kSecret}, "token file (its path is not shown"},
      {{"--token-file=empty"}, "token file \"empty\" must start with a line"},
      {{"--token-file=binary"}, "printable ASCII"},
      {{"--token-file=."}, "cannot be read: Is a directory"},
      {{"--token=" + std::string(kSecret)}, "--token is not a flag"},
      {{kSecret}, "neither a command nor a flag"},
      {{"--tls-ca=" + key}, "CA file (its path is not shown"},
      {{"--tls-ca=caller.key"}, "holds no PEM certificate"},
      {{"--tls-client-cert=caller.pem"}, "needs both"},
      {{"--tls-client-cert=caller.pem", "--tls-client-key=" + key}, "key file (its path is not"},
      {{"--tls-client-cert=caller.pem", "--tls-client-key=token"}, "no unencrypted PEM private"},
      {{"--tls-client-cert=ca.pem", "--tls-client-key=caller.key"}, "does not match"}};
  for (auto [words, message] : cases) {
    words.insert(words.begin(), "info");
    const Outcome outcome = Finish(Spawn(Command("unix:absent", words)));
    EXPECT_GT(outcome.exit_code, 0);
    EXPECT_THAT(outcome.err, HasSubstr(message));
    EXPECT_THAT(outcome.out + outcome.err,
                testing::Not(testing::AnyOf(HasSubstr(kSecret), HasSubstr(key_line))));
  }
}

}  // namespace
}  // namespace mla
