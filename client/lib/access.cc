#include "access.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "reasons.h"

namespace mla {
namespace {

constexpr size_t kMaxFileBytes = 4 << 20;
constexpr size_t kMaxTokenBytes = 4096;  // gRPC allows 8 KiB for all of a call's metadata.

absl::Status FileError(const char* role, const std::string& path, const std::string& problem) {
  const std::string name = access(path.c_str(), F_OK) == 0
                               ? absl::StrCat(" \"", absl::CEscape(path), "\"")
                               : " (its path is not shown, in case that is a secret)";
  return absl::InvalidArgumentError(absl::StrCat("the ", role, " file", name, " ", problem));
}

absl::StatusOr<std::string> ReadSmallFile(const char* role, const std::string& path) {
  const auto unreadable = [&] {
    return FileError(role, path, absl::StrCat("cannot be read: ", std::strerror(errno)));
  };
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return unreadable();
  const absl::Cleanup closer = [&] { close(file); };
  std::string text;
  std::array<char, 4096> block;
  while (text.size() <= kMaxFileBytes) {
    const ssize_t got = read(file, block.data(), block.size());
    if (got == 0) return text;
    if (got < 0 && errno != EINTR) return unreadable();
    if (got > 0) text.append(block.data(), got);
  }
  return FileError(role, path, absl::StrCat("has more than ", kMaxFileBytes, " bytes"));
}

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  MLA_ASSIGN_OR_RETURN(std::string token, ReadSmallFile("token", path));
  token.resize(std::min(token.find('\n'), token.size()));
  absl::StripAsciiWhitespace(&token);
  // gRPC aborts on metadata that is not printable.
  if (token.empty() || token.size() > kMaxTokenBytes ||
      !std::ranges::all_of(token, absl::ascii_isprint)) {
    return FileError("token", path,
                     absl::StrCat("must start with a line of 1 to ", kMaxTokenBytes,
                                  " printable ASCII characters"));
  }
  return token;
}

// The first object of its kind in `text`, or null.
template <typename Object>
std::shared_ptr<Object> ParsePem(const std::string& text,
                                 Object* (*parse)(BIO*, Object**, pem_password_cb*, void*),
                                 void (*release)(Object*)) {
  const std::shared_ptr<BIO> input(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())),
                                   BIO_free);
  // Without an empty password, an encrypted key would ask for one at the terminal.
  return {parse(input.get(), nullptr, nullptr, const_cast<char*>("")), release};
}

absl::StatusOr<std::shared_ptr<X509>> ReadCertificates(const char* role, const std::string& path,
                                                       std::string& text) {
  MLA_ASSIGN_OR_RETURN(text, ReadSmallFile(role, path));
  std::shared_ptr<X509> first = ParsePem(text, PEM_read_bio_X509, X509_free);
  if (first == nullptr) return FileError(role, path, "holds no PEM certificate");
  return first;
}

absl::Status ReadIdentity(const TlsOptions& tls, grpc::SslCredentialsOptions& pem) {
  if (tls.client_cert_file.empty() || tls.client_key_file.empty()) {
    return absl::InvalidArgumentError("mutual TLS needs both a client certificate and its key");
  }
  MLA_ASSIGN_OR_RETURN(
      const auto certificate,
      ReadCertificates("client certificate", tls.client_cert_file, pem.pem_cert_chain));
  MLA_ASSIGN_OR_RETURN(pem.pem_private_key, ReadSmallFile("client key", tls.client_key_file));
  const auto key = ParsePem(pem.pem_private_key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (key == nullptr) {
    return FileError("client key", tls.client_key_file, "holds no unencrypted PEM private key");
  }
  if (X509_check_private_key(certificate.get(), key.get()) != 1) {
    return FileError("client key", tls.client_key_file, "does not match the client certificate");
  }
  return absl::OkStatus();
}

absl::Status Reworded(const absl::Status& status, const std::string& message) {
  return MakeStatus(status.raw_code(), message, ErrorReasonOf(status));
}

// gRPC tells these apart only in words.
const char* LikelyCause(absl::string_view message, const std::optional<TlsOptions>& tls) {
  const auto says = [&](const char* words) { return absl::StrContains(message, words); };
  if (says("is not in peer certificate")) return "its certificate is for another server name";
  if (says("certificate verify failed")) return "its certificate has expired or is from another CA";
  if (says("wrong version number")) return "it does not use TLS";
  if (!says("Socket closed") && !says("reset by peer") && !says("Broken pipe") &&
      !says("Handshake read failed") && !says("unwrap failed")) {
    return nullptr;
  }
  if (!tls) return "it may require TLS, or have too many connections";
  return tls->client_cert_file.empty() ? "it may require a client certificate, or not use TLS"
                                       : "it may not trust the client certificate, or not use TLS";
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ClientCredentials(
    const std::optional<TlsOptions>& tls) {
  if (!tls) return grpc::InsecureChannelCredentials();
  // An error left in this thread's queue would be blamed on its next TLS connection.
  const absl::Cleanup forget_errors = [] { ERR_clear_error(); };
  grpc::SslCredentialsOptions pem;
  if (!tls->ca_file.empty()) {
    MLA_RETURN_IF_ERROR(ReadCertificates("CA", tls->ca_file, pem.pem_root_certs).status());
  }
  if (!tls->client_cert_file.empty() || !tls->client_key_file.empty()) {
    MLA_RETURN_IF_ERROR(ReadIdentity(*tls, pem));
  }
  return grpc::SslCredentials(pem);
}

absl::StatusOr<std::unique_ptr<ClientToken>> ClientToken::Open(const std::string& path) {
  MLA_ASSIGN_OR_RETURN(std::string token, ReadToken(path));
  return std::make_unique<ClientToken>(path, std::move(token));
}

ClientToken::ClientToken(std::string path, std::string token)
    : path_(std::move(path)), token_(std::move(token)) {}

std::string ClientToken::Get() {
  const MutexLock lock(mutex_);
  if (const Clock::time_point now = Clock::now(); now - read_at_ >= std::chrono::seconds(1)) {
    read_at_ = now;
    // A pipe can be read only once.
    if (struct stat file; stat(path_.c_str(), &file) == 0 && S_ISREG(file.st_mode)) {
      token_ = ReadToken(path_).value_or(token_);
    }
  }
  return token_;
}

absl::Status ExplainFirstFailure(const absl::Status& failure, const std::string& target,
                                 const ClientOptions& options) {
  if (absl::IsUnauthenticated(failure)) {
    const char* problem = options.token_file.empty() ? " requires a token, and no token file is set"
                                                     : " does not accept the token";
    return Reworded(failure, absl::StrCat("the server at ", target, problem));
  }
  const std::string start = absl::StrCat("cannot reach a server at ", target, ": ");
  if (absl::IsDeadlineExceeded(failure)) {
    return absl::UnavailableError(
        absl::StrCat(start, "no answer in ", options.connect_timeout.count(), " ms"));
  }
  const char* cause = LikelyCause(failure.message(), options.tls);
  if (cause == nullptr) return Reworded(failure, absl::StrCat(start, failure.message()));
  return Reworded(failure, absl::StrCat(start, cause, " (", failure.message(), ")"));
}

}  // namespace mla
