//! A private CA, and a certificate from it for 127.0.0.1 that also serves as a client's.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tempfile::TempDir;

pub struct Certificates(TempDir);

impl Certificates {
    pub fn new() -> Self {
        let directory = TempDir::new().unwrap();
        for more in [
            "-subj /CN=ca -keyout ca.key -out ca.pem",
            "-subj /CN=host -keyout host.key -out host.pem -CA ca.pem -CAkey ca.key \
             -addext subjectAltName=IP:127.0.0.1,IP:::ffff:127.0.0.1,DNS:api.test -addext basicConstraints=CA:FALSE",
        ] {
            let arguments = format!("req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 {more}");
            let output = Command::new("openssl").args(arguments.split(' ')).current_dir(&directory).output();
            let output = output.expect("openssl is missing");
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        Self(directory)
    }

    pub fn for_server(&self, wants_client_certificate: bool) -> ServerConfig {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let read = |name| CertificateDer::from_pem_file(self.file(name)).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(read("ca.pem")).unwrap();
        let verifier = match wants_client_certificate {
            true => WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone()).build().unwrap(),
            false => WebPkiClientVerifier::no_client_auth(),
        };
        let key = PrivateKeyDer::from_pem_file(self.file("host.key")).unwrap();
        let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
        builder.with_client_cert_verifier(verifier).with_single_cert(vec![read("host.pem")], key).unwrap()
    }

    /// `ca.pem`, `host.pem` or `host.key`.
    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }
}
