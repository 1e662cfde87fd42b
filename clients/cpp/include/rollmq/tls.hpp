// TLS over a Socket, if ROLLMQ_OPENSSL is defined. Users include client.hpp.
#pragma once

#include "rollmq/sha256.hpp"
#include "rollmq/socket.hpp"

#ifdef ROLLMQ_OPENSSL
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#endif

namespace rollmq::detail {

#ifdef ROLLMQ_OPENSSL

constexpr bool kHasTls = true;

// OpenSSL works on memory, so the socket keeps its deadlines and a broken one raises no signal.
class Tls {
 public:
  // Without a fingerprint, the system must trust the certificate for this host.
  Tls(Socket& socket, const std::string& host, const std::string& fingerprint, Clock::time_point deadline)
      : socket_(socket) {
    std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> context(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
    if (!context) throw Error("OpenSSL does not start.");
    SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
    if (fingerprint.empty()) SSL_CTX_set_default_verify_paths(context.get());
    ssl_.reset(SSL_new(context.get()));
    if (!ssl_) throw Error("OpenSSL does not start.");
    SSL_set_bio(ssl_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
    if (!X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(ssl_.get()), host.c_str())) {
      SSL_set1_host(ssl_.get(), host.c_str());
      SSL_set_tlsext_host_name(ssl_.get(), host.c_str());
    }
    if (fingerprint.empty()) SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);

    if (complete([&] { return SSL_connect(ssl_.get()); }, deadline) <= 0) {
      if (auto verdict = SSL_get_verify_result(ssl_.get()); fingerprint.empty() && verdict != X509_V_OK)
        throw Error("The certificate at " + host + " is not trusted: " + X509_verify_cert_error_string(verdict) +
                    ". Add its #FINGERPRINT from the run's log to the address, or name its authority's certificate in "
                    "SSL_CERT_FILE.");
      throw Error("TLS with " + host + " failed (" + reason() + "). Give the run --tls-cert, or leave out tls://.");
    }
    if (auto found = peer_fingerprint(); !fingerprint.empty() && found != fingerprint)
      throw Error("The certificate at " + host + " has the fingerprint " + found +
                  ", and not the one in the client's address. Copy the address from the run's log.");
  }

  void write(const std::string& data, Clock::time_point deadline) {
    if (complete([&] { return SSL_write(ssl_.get(), data.data(), static_cast<int>(data.size())); }, deadline) <= 0)
      throw ConnectionLost(reason());
  }

  // At least one byte.
  std::string read(Clock::time_point deadline) {
    char data[16384];
    int count = complete([&] { return SSL_read(ssl_.get(), data, sizeof data); }, deadline);
    if (count <= 0) throw ConnectionLost(reason());
    return {data, static_cast<size_t>(count)};
  }

 private:
  template <class Call>
  int complete(Call call, Clock::time_point deadline) {
    while (true) {
      ERR_clear_error();
      int result = call();
      bool needs_more = result <= 0 && SSL_get_error(ssl_.get(), result) == SSL_ERROR_WANT_READ;
      if (result <= 0 && !needs_more) return result;
      std::string outgoing(BIO_ctrl_pending(SSL_get_wbio(ssl_.get())), '\0');
      if (!outgoing.empty()) BIO_read(SSL_get_wbio(ssl_.get()), outgoing.data(), static_cast<int>(outgoing.size()));
      socket_.write(outgoing, deadline);
      if (!needs_more) return result;
      auto incoming = socket_.read(deadline);
      BIO_write(SSL_get_rbio(ssl_.get()), incoming.data(), static_cast<int>(incoming.size()));
    }
  }

  std::string peer_fingerprint() const {
    std::unique_ptr<X509, void (*)(X509*)> certificate(SSL_get_peer_certificate(ssl_.get()), X509_free);
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned int size = 0;
    if (certificate) X509_digest(certificate.get(), EVP_sha256(), digest, &size);
    return hexadecimal({digest, digest + size});
  }

  static std::string reason() {
    const char* text = ERR_reason_error_string(ERR_peek_error());
    return text ? text : "it closed the connection";
  }

  Socket& socket_;
  std::unique_ptr<SSL, void (*)(SSL*)> ssl_{nullptr, SSL_free};
};

#else

constexpr bool kHasTls = false;

// Never made, because an address with tls:// is refused first.
struct Tls {
  Tls(Socket&, const std::string&, const std::string&, Clock::time_point) {}
  void write(const std::string&, Clock::time_point) {}
  std::string read(Clock::time_point) { return {}; }
};

#endif

}  // namespace rollmq::detail
