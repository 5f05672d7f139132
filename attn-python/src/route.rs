//! From what a call needs to the kernels that may serve it. Every verdict is the rules'.

use std::cell::RefCell;
use std::sync::Arc;

use attn_runtime::device::Device;
use attn_runtime::engine::on_demand::Work;
use attn_spec::tuning::Tuning;
use attn_spec::{
    Accum, ArchList, Choice, Config, Dtype, Effect, Family, HeadDim, Key, Layout, Mask, Plan,
    Quant, Settings, Table, Value, Variant, Variants, Version,
};

use crate::error::{Error, Result};

/// What a call needs of its kernel, and what it would like.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Need {
    pub(crate) config: Config,
    /// Whether splitting the keys may make it faster.
    pub(crate) is_decoding: bool,
    /// Whether a backward pass may follow. A kernel that has one keeps a more exact log-sum-exp.
    pub(crate) is_training: bool,
    /// Whether that pass gives the gradient of the bias.
    pub(crate) learns_bias: bool,
    /// Whether that pass may sum in any order.
    pub(crate) is_unordered: bool,
    /// Whether its tensors can be given wider heads.
    pub(crate) can_pad: bool,
}

impl Need {
    /// `config` with all that the backward pass needs, in each mode that it allows, the fastest first.
    fn for_training(&self, config: Config) -> Vec<Config> {
        let ordered = Config { backward: true, bias_grad: self.learns_bias, ..config };
        let unordered = self.is_unordered.then_some(Config { deterministic: false, ..ordered });
        unordered.into_iter().chain([ordered]).collect()
    }
}

/// The precisions that a call allows.
#[derive(Clone, Default)]
pub(crate) struct Modes {
    pub(crate) otherwise: Vec<Settings>,
    /// Whether the first that suits the GPU counts as the one asked for.
    pub(crate) by_gpu: bool,
}

pub(crate) enum Route {
    Kernels(Table),
    Padded(HeadDim),
}

pub(crate) struct Planner {
    pub(crate) device: Device,
    pub(crate) toolkit: Version,
    /// The files that were precompiled, whose guards hold for every call.
    pub(crate) files: Vec<Variants>,
    /// That of those files, then that of the process.
    pub(crate) tuning: Arc<Tuning>,
    /// What the plans so far have had to say of that.
    pub(crate) warnings: RefCell<Vec<String>>,
    /// What the plan of the last table has to say of the unproved family.
    pub(crate) advice: RefCell<Option<String>>,
}

impl Planner {
    /// The plan of `file` for this device. One that the toolkit does not know gets Ada's PTX.
    pub(crate) fn plan(&self, file: &Variants) -> Result<Plan> {
        let plan_for = |archs: &str| {
            Plan::new(file, &archs.parse::<ArchList>()?, self.toolkit).map_err(Error::Invalid)
        };
        let own = plan_for(&self.device.sm.to_string())?;
        if !own.archs.is_empty() {
            return Ok(own);
        }
        let through_ptx = plan_for("8.9+PTX")?;
        match through_ptx.archs.iter().any(|arch| arch.rank_on(self.device.sm).is_some()) {
            true => Ok(through_ptx),
            false => {
                let refusals = own.skipped.iter().flat_map(|skipped| &skipped.refusals);
                let rules = refusals.map(|refusal| refusal.rule.clone()).collect();
                Err(Error::Unsupported(own.failure(true).unwrap_or_default(), rules))
            }
        }
    }

    fn table(&self, config: &Config, otherwise: &[Settings]) -> Result<Table> {
        let settings = Settings::from(config);
        // A head dim of 0, for one, is no value at all.
        settings.iter().try_for_each(|(key, value)| key.parse(&value.to_string()).map(drop))?;
        let variant = Variant {
            name: NAME.into(),
            axes: settings.iter().map(|(key, value)| (key, vec![value])).collect(),
            otherwise: otherwise.into(),
            functions: config.functions,
            archs: None,
        };
        let guards = self.files.iter().flat_map(|file| file.guards.clone()).collect();
        let (variants, tuning) = (vec![variant], self.tuning.clone());
        let plan = self.plan(&Variants { variants, guards, tuning, ..Variants::default() })?;
        let Device { sm, model, .. } = self.device;
        let failures =
            plan.cells.iter().filter_map(|cell| Some(cell.failures(cell.on(sm, model)?)));
        self.warnings
            .borrow_mut()
            .extend(failures.flatten().chain(plan.stale.warnings_of_a_part()));
        self.advice.replace(plan.cells.iter().find_map(|cell| cell.advice_on(sm, model)));
        Ok(plan.table(NAME, |_| true))
    }

    fn first_choice(&self, table: &Table) -> Option<Choice> {
        self.device.dispatch(table).choices().next().cloned()
    }

    /// Whether it would run on the portable family, if it runs at all.
    fn is_slow(&self, config: &Config, otherwise: &[Settings]) -> Option<bool> {
        let choice = self.first_choice(&self.table(config, otherwise).ok()?)?;
        Some(choice.kernel.config.family == Family::Portable)
    }

    fn runs(&self, config: &Config, otherwise: &[Settings]) -> bool {
        self.is_slow(config, otherwise).is_some()
    }

    /// `config` with what `need` would like too, unless that would cost it the tensor cores.
    fn with_extras(&self, need: &Need, config: Config, otherwise: &[Settings]) -> Config {
        let (is_slow, exact) = (self.is_slow(&config, otherwise), in_the_same_mode(otherwise));
        let trains = |training: &Config| self.is_slow(training, &exact) == is_slow;
        let decoding = Config { split_kv: true, ..config };
        (need.is_training.then(|| need.for_training(config).into_iter().find(trains)).flatten())
            .or_else(|| (need.is_decoding && self.runs(&decoding, otherwise)).then_some(decoding))
            .unwrap_or(config)
    }

    /// For attention: the kernels as asked, else those for padded heads, else the portable family's.
    pub(crate) fn attention(&self, need: &Need, modes: &Modes) -> Result<Route> {
        let (mut config, mut otherwise) = (need.config, modes.otherwise.clone());
        if modes.by_gpu {
            config = self.with_native_mode(config, &otherwise);
        }
        if config.backward {
            otherwise = in_the_same_mode(&otherwise);
        }
        let listed = match need.is_training {
            true => need.for_training(config),
            // Either mode has the same forward pass.
            false => vec![config, Config { deterministic: false, ..config }],
        };
        if let Some(table) = listed.iter().find_map(|one| self.precompiled(one, &otherwise)) {
            return Ok(Route::Kernels(table));
        }

        let with_extras = |config: Config, otherwise: &[Settings]| {
            self.table(&self.with_extras(need, config, otherwise), otherwise).map(Route::Kernels)
        };
        if self.runs(&config, &otherwise) {
            return with_extras(config, &otherwise);
        }
        // Each call would copy the whole of a paged cache, and block scales would need padding too.
        if need.can_pad && config.layout != Layout::Paged && config.dtype != Dtype::Mxfp8 {
            let fits = |&head_dim: &HeadDim| self.runs(&Config { head_dim, ..config }, &otherwise);
            if let Some(head_dim) = wider(config.head_dim).find(fits) {
                return Ok(Route::Padded(head_dim));
            }
        }
        if config.family == Family::Auto {
            let last_resorts = [Settings::default()].into_iter().chain(otherwise.clone());
            let all = Vec::from_iter(otherwise.iter().copied().chain(last_resorts.map(portable)));
            if self.runs(&config, &all) {
                return with_extras(config, &all);
            }
        }
        // Its engine will say why not, once it has found the arguments sound.
        self.table(&config, &otherwise).map(Route::Kernels)
    }

    /// For merging, appending and copying, which many kernels can do: one that is loaded, if there is any.
    pub(crate) fn helper(&self, work: Work, loaded: &[Config]) -> Result<Route> {
        let fits = |config: &&Config| {
            work.config_near(config) == **config && config.family != Family::Portable
        };
        let config = loaded.iter().find(fits).copied().unwrap_or_else(|| match work.config() {
            // The kernel that is most likely to read the cache next.
            cache if cache.layout == Layout::Paged => {
                Config { mask: Mask::Causal, split_kv: true, ..cache }
            }
            plain => plain,
        });
        let mut unquantised = portable(Settings::default());
        unquantised.set(Key::Quant, Value::Quant(Quant::None));
        unquantised.set(Key::Accum, Value::Accum(Accum::Fp32));
        let table = self.table(&config, &[unquantised])?;
        // The family makes no difference to such work.
        self.advice.take();
        Ok(Route::Kernels(table))
    }

    /// `config` in the mode that this GPU would take for a plain call under a toolkit that lacks nothing.
    fn with_native_mode(&self, config: Config, otherwise: &[Settings]) -> Config {
        let newest = self.toolkit.max(Version::PINNED_TOOLKIT);
        let device = Device { driver: newest, ..self.device };
        let ideal = Self {
            device,
            toolkit: newest,
            files: Vec::new(),
            tuning: Arc::default(),
            warnings: RefCell::default(),
            advice: RefCell::default(),
        };
        let (quant, accum) = (config.quant, config.accum);
        let plain = Config { quant, accum, ..Config::new(Dtype::F16, 128.into()) };
        let choice =
            ideal.table(&plain, otherwise).ok().and_then(|table| ideal.first_choice(&table));
        match choice.map(|choice| choice.kernel.config) {
            // A GPU that has none of the quantised modes is told so.
            Some(Config { quant, accum, .. }) if quant != Quant::None => {
                Config { quant, accum, ..config }
            }
            _ => config,
        }
    }

    /// The kernels of a precompiled variant that computes what `config` does, and can do all that it can.
    fn precompiled(&self, config: &Config, otherwise: &[Settings]) -> Option<Table> {
        let serves = |listed: &Config| {
            let has = |&key: &Key| match (key.effect(), config.get(key)) {
                (Effect::Extra, Value::Flag(false)) | (_, Value::Family(Family::Auto)) => true,
                (_, value) => listed.get(key) == value,
            };
            Key::ALL.iter().all(has)
                && listed.functions == config.functions
                && listed.deterministic == config.deterministic
        };
        let variants = self.files.iter().flat_map(|file| &file.variants);
        variants.filter(|variant| variant.is_for(self.device.sm)).find_map(|variant| {
            let otherwise = if otherwise.is_empty() { &variant.otherwise } else { otherwise };
            let tables = variant.configs().into_iter().filter(serves);
            (tables.filter_map(|listed| self.table(&listed, otherwise).ok()))
                .find(|table| self.first_choice(table).is_some())
        })
    }
}

/// What messages call the kernels of a call.
const NAME: &str = "attention";

/// Those of `otherwise` that a backward pass can take. The others would give the gradients of another function
/// than the forward pass computed.
fn in_the_same_mode(otherwise: &[Settings]) -> Vec<Settings> {
    let keeps_it =
        |one: &&Settings| [Key::Quant, Key::Accum].iter().all(|&key| one.get(key).is_none());
    otherwise.iter().filter(keeps_it).copied().collect()
}

fn portable(mut settings: Settings) -> Settings {
    settings.set(Key::Family, Value::Family(Family::Portable));
    settings
}

/// Head dims that `own` fits in, narrowest first: each side rounded up to a multiple of a power of two, and then
/// both made alike.
fn wider(own: HeadDim) -> impl Iterator<Item = HeadDim> {
    (1..10).flat_map(move |power| {
        let round = |dim: u32| dim.checked_next_multiple_of(1 << power).unwrap_or(dim);
        let (qk, v) = (round(own.qk), round(own.v));
        [HeadDim { qk, v }, qk.max(v).into()]
    })
}
