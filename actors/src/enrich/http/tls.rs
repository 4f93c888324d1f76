//! Which servers are trusted, and which certificate is shown to them.

use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

/// Trusts the system's certificates and those in `ca`. `identity` is a certificate chain and its key.
pub fn tls_config(ca: Option<&Path>, identity: Option<(&Path, &Path)>) -> Result<Arc<ClientConfig>, String> {
    let unreadable = |path: &Path, error| format!("cannot read {}: {error}", path.display());
    let certificates =
        |path: &Path| match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
            Ok(found) if found.is_empty() => Err(format!("{} holds no PEM certificate", path.display())),
            read => read.map_err(|error| unreadable(path, error)),
        };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    for certificate in ca.map(certificates).transpose()?.into_iter().flatten() {
        roots.add(certificate).map_err(|error| format!("the CA certificate is unusable: {error}"))?;
    }
    let builder = tls_builder().with_root_certificates(roots);
    let mut config = match identity {
        None => builder.with_no_client_auth(),
        Some((chain, key)) => {
            let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, error))?;
            let config = builder.with_client_auth_cert(certificates(chain)?, key);
            config.map_err(|error| format!("the client certificate is unusable: {error}"))?
        }
    };
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}

/// For plain HTTP: reading the system's certificates is a good part of the start-up time.
pub(super) fn no_tls() -> Arc<ClientConfig> {
    Arc::new(tls_builder().with_root_certificates(RootCertStore::empty()).with_no_client_auth())
}

fn tls_builder() -> rustls::ConfigBuilder<ClientConfig, rustls::WantsVerifier> {
    ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .expect("the default provider supports the default versions")
}
