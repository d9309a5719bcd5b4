//! TLS clients for HTTPS checks, one for each set of trusted certificates.

use crate::config::{Check, Http, Trust};
use rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use std::sync::{Arc, Mutex, PoisonError, Weak};

pub type Connector = tokio_rustls::TlsConnector;

#[derive(Default)]
pub struct TlsClients(Mutex<Vec<(Trust, Weak<ClientConfig>)>>);

impl TlsClients {
    /// `None` for a check without TLS.
    pub fn connector(&self, check: &Check) -> Option<Connector> {
        let Check::Http(Http { tls: Some(trust), .. }) = check else { return None };
        let mut clients = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        clients.retain(|(_, client)| client.strong_count() > 0);
        let shared = clients.iter().find(|(known, _)| known == trust);
        let client = shared.and_then(|(_, client)| client.upgrade()).unwrap_or_else(|| {
            let client = Arc::new(client(trust));
            clients.push((trust.clone(), Arc::downgrade(&client)));
            client
        });
        Some(client.into())
    }
}

fn client(trust: &Trust) -> ClientConfig {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, and probes hold no secrets"
    )]
    let provider = crypto::ring::default_provider();
    let anyone = AnyCertificate(provider.signature_verification_algorithms);
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match trust {
        Trust::System => rustls_native_certs::load_native_certs().certs,
        Trust::Roots(certificates) => certificates.clone(),
        Trust::Anyone => Vec::new(),
    });
    let mut client = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .with_root_certificates(roots)
        .with_no_client_auth();
    if *trust == Trust::Anyone {
        client.dangerous().set_certificate_verifier(Arc::new(anyone));
    }
    // A resumed session would hide a certificate that has expired or been replaced.
    client.resumption = Resumption::disabled();
    client
}

/// Accepts any certificate whose key the server holds: `verify = false`.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
