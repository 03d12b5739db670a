// Tokens and TLS, with certificates from the openssl command.
#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "tests/server/wire_fixture.h"

namespace mla {
namespace {

class Access : public WireTest {
 protected:
  void SetUp() override { std::filesystem::create_directory(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::string PathOf(const std::string& name) const { return folder_ + "/" + name; }

  std::string Save(const std::string& name, const std::string& text) const {
    std::ofstream(PathOf("new")) << text;
    std::filesystem::rename(PathOf("new"), PathOf(name));
    return PathOf(name);
  }

  std::string Contents(const std::string& name) const {
    return (std::stringstream() << std::ifstream(PathOf(name)).rdbuf()).str();
  }

  // NAME.crt and NAME.key, for 127.0.0.1. Each is its own authority.
  void MakeCertificate(const std::string& name) const {
    const std::string command = absl::StrCat(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=",
        name, " -addext subjectAltName=IP:127.0.0.1 -keyout '", PathOf(name), ".key' -out '",
        PathOf(name), ".crt' 2>/dev/null");
    ASSERT_EQ(std::system(command.c_str()), 0);  // NOLINT(bugprone-command-processor)
  }

  std::vector<std::string> TlsFlags(std::vector<std::string> more = {}) const {
    MakeCertificate("server");
    more.insert(more.begin(),
                {"--tls-cert=" + PathOf("server.crt"), "--tls-key=" + PathOf("server.key")});
    return more;
  }

  // Without the sequences, which it could not make.
  void Launch(const std::vector<std::string>& flags) {
    server_ = ServerProcess::Start(flags).value();
    Dial(server_->address());
  }

  void DialTls(const std::string& authority, const std::string& identity = "none") {
    Dial(server_->address(),
         grpc::SslCredentials({Contents(authority + ".crt"), Contents(identity + ".key"),
                               Contents(identity + ".crt")}));
  }

  Reply<std::string> InfoWith(const std::string& authorization) {
    return RawCall("/mla.v1.DecodeService/GetInfo", "", authorization);
  }

  const std::string folder_ = absl::StrCat(::testing::TempDir(), "mla-", getpid(), ".access");
};

TEST_F(Access, EveryCallButHealthNeedsTheToken) {
  Launch({"--token-file=" + Save("token",
                                 "\xef\xbb\xbf"
                                 "first-secret\r\n\r\n second-secret\n"),
          "--log-level=debug"});
  const auto& service = *v1::Tensor::descriptor()->file()->service(0);
  for (int i = 0; i < service.method_count(); ++i) {
    const std::string name(service.method(i)->name());
    const std::string method = "/mla.v1.DecodeService/" + name;
    EXPECT_THAT(RawCall(method, ""), Fails(Code::UNAUTHENTICATED, "needs a token")) << method;
    for (const char* wrong :
         {"Bearer first-secre", "Bearer first-secrets", "first-secret", "Bearer"}) {
      EXPECT_THAT(RawCall(method, "", wrong), Fails(Code::UNAUTHENTICATED, "wrong")) << method;
    }
    EXPECT_NE(RawCall(method, "", "Bearer first-secret").status.error_code(),
              Code::UNAUTHENTICATED);
    EXPECT_EQ(Calls(name, "UNAUTHENTICATED"), 5);
  }
  EXPECT_THAT(Info(), FailsFor(v1::ERROR_REASON_ACCESS_DENIED));
  EXPECT_THAT(InfoWith("bearer second-secret"), Succeeds());
  EXPECT_EQ(Health(), "SERVING");
  EXPECT_THAT(RawCall("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", ":\x01*"),
              Fails(Code::UNIMPLEMENTED, ""));
  EXPECT_THAT(server_->Log() + *server_->Scrape(), ::testing::Not(HasSubstr("-secre")));
}

TEST_F(Access, TokensChangeWithoutARestartAndABadFileChangesNothing) {
  Launch({"--token-file=" + Save("token", "old")});
  Save("token", "new");
  EXPECT_TRUE(Eventually([&] { return InfoWith("Bearer new").status.ok(); }));
  EXPECT_THAT(InfoWith("Bearer old"), Fails(Code::UNAUTHENTICATED, ""));
  Save("token", "");
  EXPECT_TRUE(
      Eventually([&] { return server_->Log().find("last good tokens") != std::string::npos; }));
  EXPECT_THAT(InfoWith("Bearer new"), Succeeds());
  EXPECT_THAT(Info(), Fails(Code::UNAUTHENTICATED, ""));
}

TEST_F(Access, TlsShutsOutPlaintextButForHealthAndTheLocalSocket) {
  Launch(TlsFlags({"--health-listen=127.0.0.1:0", "--local-listen=unix:" + PathOf("socket")}));
  EXPECT_THAT(Info(), Fails(Code::UNAVAILABLE, ""));
  DialTls("server");
  ASSERT_THAT(Create("a"), Succeeds());
  ExpectMeans(Decode(MeanRequest({{"a", 1, {2}}}, 16)), {2}, 16);

  Dial("unix:" + PathOf("socket"));
  EXPECT_THAT(Call(&Stub::Drain, {}), Succeeds());
  Dial(ReadyField("health_listen"));
  EXPECT_EQ(Health("serving"), "SERVING");
  EXPECT_EQ(Health("accepting"), "NOT_SERVING");
  EXPECT_THAT(Get("a"), Fails(Code::UNIMPLEMENTED, ""));
  server_->Signal(SIGTERM);
  EXPECT_EQ(server_->Wait(std::chrono::seconds(5)), 0);
}

TEST_F(Access, MutualTlsNeedsACertificateFromItsAuthority) {
  MakeCertificate("caller");
  MakeCertificate("stranger");
  Launch(TlsFlags({"--tls-client-ca=" + PathOf("caller.crt")}));
  for (const char* identity : {"none", "stranger"}) {
    DialTls("server", identity);
    EXPECT_THAT(Info(), Fails(Code::UNAVAILABLE, "")) << identity;
  }
  DialTls("server", "caller");
  EXPECT_THAT(Info(), Succeeds());
}

TEST_F(Access, ARenewedCertificateIsTakenUpAndTheCacheKept) {
  Launch(TlsFlags());
  DialTls("server");
  ASSERT_THAT(Create("a"), Succeeds());
  MakeCertificate("renewed");
  Save("server.key", Contents("renewed.key"));
  Save("server.crt", Contents("renewed.crt"));
  EXPECT_TRUE(Eventually([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    DialTls("renewed");
    return Get("a").status.ok();
  }));
}

TEST_F(Access, ABadFileStopsTheStartAndIsNotQuoted) {
  MakeCertificate("other");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"--tls-key=" + PathOf("other.key"), "--tls-key: expected the unencrypted PEM key of"},
      {"--tls-cert=" + PathOf("other.key"), "--tls-cert: expected a PEM certificate"},
      {"--tls-client-ca=" + Save("empty", ""), "--tls-client-ca: expected PEM certificates"},
      {"--tls-key=my-secret", R"("--tls-key: cannot read the file: No such file or directory")"},
      {"--token-file=my-secret",
       R"("--token-file: cannot read the file: No such file or directory")"},
      {"--token-file=" + folder_, "Is a directory"},
      {"--token-file=" + PathOf("empty"), "the file has no token"},
      {"--token-file=" + Save("spaced", "a\nb c"), R"("--token-file: line 2 is not a token)"}};
  for (const auto& [flag, text] : cases) ExpectNoStart(TlsFlags({flag}), 2, text);
  ExpectNoStart({"--tls-cert=x"}, 2, "need each other");
  ExpectNoStart({"--tls-client-ca=x"}, 2, "needs --tls-cert");
}

TEST_F(Access, ListeningBeyondLoopbackWarnsUnlessItIsProtected) {
  const std::string token = "--token-file=" + Save("token", "secret");
  const auto log_with = [&](const std::vector<std::string>& flags) {
    return ServerProcess::Start(flags).value()->Log();
  };
  const char* wide = "--listen=0.0.0.0:0";
  EXPECT_THAT(log_with({"--listen=localhost:0"}), ::testing::Not(HasSubstr("listening without")));
  EXPECT_THAT(log_with({wide}), HasSubstr(R"("warning","message":"listening without protection")"));
  EXPECT_THAT(log_with(TlsFlags({wide})), HasSubstr("without protection"));
  EXPECT_THAT(log_with({wide, token}), HasSubstr("without encryption"));
  EXPECT_THAT(log_with(TlsFlags({wide, token})), ::testing::Not(HasSubstr("listening without")));
}

}  // namespace
}  // namespace mla
