//! Which kernels a call means.

use super::{Method, Methods};
use crate::{Config, Key, Settings};

/// What a call says of its kernel: options by their values, and others by the inputs that it gives or leaves out.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    /// What its tensors settle, and what it names.
    pub settings: Settings,
    /// The methods that gave it inputs.
    pub given: Methods,
}

impl Wanted {
    /// Takes from `defaults` each choice that the call has not made, and whether the kernel has functions.
    pub fn choose_as(&mut self, defaults: &Config) {
        for key in Methods::CHOICES.iter().map(Method::key) {
            let is_implied = self.given.iter().any(|method| method.key() == key);
            if self.settings.get(key).is_none() && !is_implied {
                self.settings.set(key, defaults.get(key));
            }
        }
        for key in [Key::Visible, Key::Score] {
            self.settings.set(key, defaults.get(key));
        }
    }

    /// Asks for the option of every method that is given, even one that `otherwise` might have supplied.
    #[inline]
    pub fn insist(&mut self) {
        for method in self.given.iter().filter(|method| Key::OVERRIDABLE.contains(&method.key())) {
            if let Some(value) = method.value() {
                self.settings.set(method.key(), value);
            }
        }
    }

    /// Whether a kernel with `config` has every input that it needs, and a use for every one that is given.
    #[inline]
    pub fn accepts(&self, config: &Config) -> bool {
        self.settings.matches(config)
            && self.given.includes(Methods::needed_by(config))
            && self.selecting().all(|method| method.is_taken_by(config))
    }

    /// The config nearest to `config` that it accepts.
    pub fn applied_to(&self, config: &Config) -> Config {
        let defaults = Config::new(config.dtype, config.head_dim);
        let lacking = Method::ALL
            .iter()
            .filter(|&&method| method.is_needed_by(config) && !self.given.contains(method));
        let dropped = lacking.map(|method| (method.key(), defaults.get(method.key())));
        let implied = self.selecting().filter_map(|method| Some((method.key(), method.value()?)));
        let near = config.with(&dropped.chain(implied).chain(self.settings.iter()).collect());
        Config { bias_grad: near.bias_grad && near.bias, ..near }
    }

    /// `otherwise` may change an option from one candidate to the next, and a rule then judges its method.
    fn selecting(&self) -> impl Iterator<Item = Method> {
        self.given.iter().filter(|method| !Key::OVERRIDABLE.contains(&method.key()))
    }
}
