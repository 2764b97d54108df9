//! Which certificates are trusted.

use std::{fmt, path::Path, sync::Arc};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use rustls_platform_verifier::Verifier;

use crate::{Error, Result};

pub(super) type Certificates = Vec<CertificateDer<'static>>;

/// `setting` is what has named the file.
pub(super) fn read_bundle(setting: &str, path: &Path) -> Result<Certificates> {
    let wrong = |cause: &dyn fmt::Display| {
        let path = path.display();
        Error::invalid(format_args!("cannot use {setting}, {path}: {cause}; name a PEM file"))
    };
    let pem = std::fs::read(path).map_err(|cause| wrong(&cause))?;
    let found: Result<Certificates, _> = CertificateDer::pem_slice_iter(&pem).collect();
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| wrong(&"it holds no certificate"))
}

/// Trusts the system's authorities, and `bundle`.
pub(super) fn config(bundle: &Certificates) -> Result<ClientConfig, rustls::Error> {
    let provider = CryptoProvider::get_default().cloned();
    let provider = provider.ok_or_else(|| rustls::Error::General("no cryptography".into()))?;
    let usual = Verifier::new_with_extra_roots(bundle.clone(), provider.clone())?;
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let verifier = Arc::new(OrItself { usual, bundle: bundle.clone() });
    let mut config =
        builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(config)
}

/// As OpenSSL does, also takes a server's certificate that is itself one of the trusted.
#[derive(Debug)]
struct OrItself {
    usual: Verifier,
    bundle: Certificates,
}

impl OrItself {
    fn trusts(&self, certificate: &CertificateDer<'_>) -> bool {
        let holds = |all: &Certificates| all.iter().any(|it| it == certificate);
        holds(&self.bundle) || holds(&rustls_native_certs::load_native_certs().certs)
    }
}

impl ServerCertVerifier for OrItself {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.usual.verify_server_cert(own, chain, name, ocsp, now) {
            // `openssl req -x509` marks what it makes as an authority. That is found only after its
            // dates have been checked, and cannot be told by type.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(cause)))
                if format!("{cause:?}").contains("CaUsedAsEndEntity") && self.trusts(own) =>
            {
                verify_server_name(&ParsedCertificate::try_from(own)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
