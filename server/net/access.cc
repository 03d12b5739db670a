#include "server/net/access.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/base/status_macros.h"

namespace mla {
namespace {

constexpr size_t kMaxSecretFileBytes = 1 << 20;

absl::Status BadFile(const char* flag, absl::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat(flag, ": ", problem));
}

absl::StatusOr<std::string> ReadSecretFile(const char* flag, const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
  std::string text;
  for (int byte = 0;
       file && text.size() <= kMaxSecretFileBytes && (byte = getc(file.get())) != EOF;) {
    text += static_cast<char>(byte);
  }
  if (!file || std::ferror(file.get()) != 0) {
    return BadFile(flag, absl::StrCat("cannot read the file: ", std::strerror(errno)));
  }
  if (text.size() <= kMaxSecretFileBytes) return text;
  return BadFile(flag, absl::StrCat("the file has more than ", kMaxSecretFileBytes, " bytes"));
}

}  // namespace

absl::Status CheckTlsFiles(const TlsFiles& files) {
  if (!files.enabled()) return absl::OkStatus();
  const std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> owner(SSL_CTX_new(TLS_server_method()),
                                                           SSL_CTX_free);
  SSL_CTX* const context = owner.get();
  if (context == nullptr) return absl::InternalError("cannot start OpenSSL");
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });
  const auto check = [](const char* flag, const std::string& path, const char* expected,
                        const auto& load) -> absl::Status {
    MLA_RETURN_IF_ERROR(ReadSecretFile(flag, path).status());
    if (load(path.c_str()) == 1) return absl::OkStatus();
    const char* reason = ERR_reason_error_string(ERR_peek_error());
    ERR_clear_error();
    return BadFile(flag, absl::StrCat("expected ", expected, ": ", reason ? reason : "it is not"));
  };
  MLA_RETURN_IF_ERROR(check("--tls-cert", files.cert, "a PEM certificate", [&](const char* path) {
    return SSL_CTX_use_certificate_chain_file(context, path);
  }));
  MLA_RETURN_IF_ERROR(
      check("--tls-key", files.key, "the unencrypted PEM key of --tls-cert", [&](const char* path) {
        return SSL_CTX_use_PrivateKey_file(context, path, SSL_FILETYPE_PEM) == 1
                   ? SSL_CTX_check_private_key(context)
                   : 0;
      }));
  if (files.client_ca.empty()) return absl::OkStatus();
  return check("--tls-client-ca", files.client_ca, "PEM certificates", [&](const char* path) {
    return SSL_CTX_load_verify_locations(context, path, nullptr);
  });
}

absl::StatusOr<std::unique_ptr<Tokens>> Tokens::Load(std::string path) {
  std::unique_ptr<Tokens> tokens(new Tokens(std::move(path)));
  MLA_RETURN_IF_ERROR(tokens->Reload());
  return tokens;
}

absl::Status Tokens::Reload() {
  constexpr const char* kFlag = "--token-file";
  MLA_ASSIGN_OR_RETURN(std::string text, ReadSecretFile(kFlag, path_));
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);  // Some editors' mark for UTF-8.
  std::vector<std::string> tokens;
  int line_number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++line_number;
    const absl::string_view token = absl::StripAsciiWhitespace(line);
    if (token.size() > kMaxTokenBytes || !std::ranges::all_of(token, absl::ascii_isgraph)) {
      return BadFile(kFlag, absl::StrCat("line ", line_number, " is not a token: expected up to ",
                                         kMaxTokenBytes, " ASCII characters with no space"));
    }
    if (!token.empty()) tokens.emplace_back(token);
  }
  if (tokens.empty()) return BadFile(kFlag, "the file has no token");
  const MutexLock lock(mutex_);
  tokens_ = std::move(tokens);
  return absl::OkStatus();
}

bool Tokens::Accepts(absl::string_view token) const {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(tokens_, [&](const std::string& known) {
    // In constant time, so that a refusal does not tell how much was right.
    return known.size() == token.size() &&
           CRYPTO_memcmp(known.data(), token.data(), known.size()) == 0;
  });
}

}  // namespace mla
