//! The plan: a verdict for every kernel that was asked for, on every architecture.

mod cell;
mod findings;
mod name;
mod packed;
mod picks;
mod refusals;
mod report;
mod rule_set;
mod sieve;
mod site;
mod stored;
mod unproved;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use cell::{Candidate, Cell, Outcome, Status};
pub use findings::Stale;
pub use name::Name;
pub use packed::pack_guards;
pub use refusals::Refusals;

use crate::rules::{Facts, Quantity, Refusal, Rule, judge, refusals_on_every_target};
use crate::text::distinct;
use crate::{
    Arch, ArchList, Config, Family, Kernel, Key, Settings, Table, Value, Variant, Variants, Version,
};
use findings::Findings;
use refusals::Book;
use rule_set::RuleSet;
use sieve::ByOption;
use site::{Entry, Site};

/// The ids under which a candidate is passed over for another. They decide no support, and so are in no table.
#[doc(hidden)]
pub const ORDERING_IDS: [&str; 2] = [crate::dispatch::order::ID, unproved::ID];

/// What will be built and what will not. Sources, cubins, dispatch tables, Rust types and refusals
/// are all made from it.
///
/// ```
/// use attn_spec::{Config, Dtype, Plan, Version};
///
/// let config = Config::new(Dtype::F16, 128.into());
/// let plan = Plan::of_one(&config, &"8.0;8.9".parse()?, Version::PINNED_TOOLKIT)?;
/// let names: Vec<String> = plan.kernels().iter().map(|kernel| kernel.name()).collect();
/// assert_eq!(names, ["attn_mma_f16_d128_sm_80", "attn_mma_f16_d128_sm_89"]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// The toolkit that compiles.
    pub toolkit: Version,
    /// The architectures that were kept, ascending.
    pub archs: Vec<Arch>,
    /// Those that were asked for and cannot be built.
    pub skipped: Vec<Skipped>,
    /// The names of all variants, including those that are for none of the architectures.
    pub variants: Vec<String>,
    /// The user's rules, some of which wait for dispatch.
    pub guards: Arc<[Rule]>,
    /// By variant, then kernel, then architecture.
    pub cells: Vec<Cell>,
    /// What it does not follow of its tuning. A manifest does not keep this.
    pub stale: Stale,
}

/// An architecture for which nothing is built.
///
/// ```
/// use attn_spec::{Config, Dtype, Plan, Version};
///
/// let config = Config::new(Dtype::F16, 128.into());
/// let plan = Plan::of_one(&config, &"7.0;8.9".parse()?, Version::PINNED_TOOLKIT)?;
/// assert_eq!(plan.skipped[0].refusals[0].rule, "arch-too-old");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skipped {
    /// The entry of the list.
    pub arch: Arch,
    /// Why.
    pub refusals: Vec<Refusal>,
}

impl Plan {
    /// The most cells that a plan may have.
    pub(crate) const MAX_CELLS: usize = 10_000;

    /// Judges every cell. Fails only if there are too many cells or guards, and then before listing any.
    pub fn new(wanted: &Variants, list: &ArchList, toolkit: Version) -> Result<Self, String> {
        let known = Facts::default().with_version(Quantity::Toolkit, toolkit);
        let (mut archs, mut skipped) = (Vec::new(), Vec::new());
        for (arch, named) in list.resolve(toolkit) {
            let mut facts = known;
            facts.target = Some(arch.target);
            match judge(&[], &facts) {
                Ok(_) => archs.push(arch),
                Err(refusals) => skipped.push((named, Skipped { arch, refusals })),
            }
        }
        // `All` means all that the toolkit has; if that is none, the reasons are worth showing.
        skipped.retain(|&(named, _)| named || archs.is_empty());

        let archs_of =
            |variant: &Variant| archs.iter().filter(|a| variant.is_for(a.target.sm)).count();
        let count = (wanted.variants.iter())
            .map(|variant| variant.count().saturating_mul(archs_of(variant)))
            .fold(0, usize::saturating_add);
        if count > Self::MAX_CELLS {
            return Err(format!(
                "the variants make {count} cells (kernels times architectures), and the limit is \
                 10,000; lists multiply, so list only the values that the program uses"
            ));
        }

        let guards: Arc<[Rule]> = wanted.guards[..].into();
        let book = Arc::new(Book::new(guards.clone()));
        if book.len() > RuleSet::CAPACITY {
            return Err(format!("{} guards are too many", guards.len()));
        }
        let findings = Findings::new(wanted, &archs, toolkit);
        let cells = judge_cells(&wanted.variants, &archs, toolkit, &book, &findings);
        Ok(Self {
            toolkit,
            skipped: skipped.into_iter().map(|(_, skipped)| skipped).collect(),
            variants: wanted.variants.iter().map(|variant| variant.name.clone()).collect(),
            guards,
            archs,
            cells,
            stale: findings.stale(),
        })
    }

    /// The plan for one `config` on each of `list`, as the variant `kernel`, with no fallbacks and no guards.
    pub fn of_one(config: &Config, list: &ArchList, toolkit: Version) -> Result<Self, String> {
        let axes = Settings::from(config).iter().map(|(key, value)| (key, vec![value])).collect();
        let variants = vec![Variant { name: "kernel".into(), axes, ..Variant::default() }];
        Self::new(&Variants { variants, ..Variants::default() }, list, toolkit)
    }

    /// Every kernel to compile, once each.
    pub fn kernels(&self) -> Vec<Kernel> {
        let kernels: BTreeSet<&Kernel> = self.cells.iter().flat_map(Cell::all_kernels).collect();
        kernels.into_iter().copied().collect()
    }

    /// The refusals that a kernel with `settings` would meet if `variant` listed it, provided that it
    /// would meet some on every architecture. Advice to list it would then be false.
    pub fn would_refuse(&self, variant: &str, settings: Settings) -> Option<Vec<Refusal>> {
        let families = match settings.get(Key::Family) {
            Some(Value::Family(Family::Auto)) => {
                Family::concrete().filter(|one| one.is_automatic()).collect()
            }
            Some(Value::Family(family)) => vec![family],
            _ => {
                let candidates = self.cells_of(variant).iter().flat_map(|cell| &cell.candidates);
                distinct(candidates.map(|one| one.config.family))
            }
        };
        let in_family = |arch: &Arch, family: Family| {
            let mut facts = Facts::default().with_version(Quantity::Toolkit, self.toolkit);
            facts.settings = settings;
            facts.settings.set(Key::Family, Value::Family(family));
            refusals_on_every_target(&self.guards, facts, arch.target)
        };
        let on_each_arch = self.archs.iter().map(|arch| {
            let in_each = families.iter().map(|&family| in_family(arch, family));
            in_each.collect::<Option<Vec<_>>>()?.into_iter().min_by_key(Vec::len)
        });
        Some(distinct(on_each_arch.collect::<Option<Vec<_>>>()?.concat()))
            .filter(|all| !all.is_empty())
    }

    /// The cells, in a run for each variant that has any.
    fn runs(&self) -> impl Iterator<Item = &[Cell]> {
        self.cells.chunk_by(|a, b| a.variant == b.variant)
    }

    fn cells_of(&self, variant: &str) -> &[Cell] {
        self.runs().find(|run| run[0].variant == variant).unwrap_or_default()
    }

    /// The dispatch table for those cells of `variant` that `keep` accepts.
    pub fn table(&self, variant: &str, keep: impl Fn(&Cell) -> bool) -> Table {
        self.table_of(
            variant,
            self.cells_of(variant).iter().filter(|cell| keep(cell)).cloned().collect(),
        )
    }

    /// The dispatch table of each variant that has any cells.
    pub fn tables(&self) -> impl Iterator<Item = Table> {
        self.runs().map(|run| self.table_of(&run[0].variant, run.to_vec()))
    }

    fn table_of(&self, variant: &str, cells: Vec<Cell>) -> Table {
        Table { variant: variant.into(), toolkit: self.toolkit, guards: self.guards.clone(), cells }
    }
}

fn judge_cells(
    variants: &[Variant],
    archs: &[Arch],
    toolkit: Version,
    book: &Arc<Book>,
    findings: &Findings,
) -> Vec<Cell> {
    let by_option = ByOption::new(book);
    let entries: Vec<Entry> = archs.iter().map(|&arch| Entry::new(book, arch, toolkit)).collect();
    let (mut sites_of_list, mut cells) = (BTreeMap::new(), Vec::new());
    for variant in variants {
        let own: Vec<&Entry> =
            entries.iter().filter(|e| variant.is_for(e.arch.target.sm)).collect();
        if own.is_empty() {
            continue;
        }
        let sites = sites_of_list
            .entry(Vec::from_iter(own.iter().map(|entry| entry.arch)))
            .or_insert_with(|| Site::all(&own, book, &by_option));
        let name = Name::from(&*variant.name);
        for config in variant.configs() {
            cells.extend(
                sites.iter().map(|site| site.plan(&name, config, &variant.otherwise, findings)),
            );
        }
    }
    cells
}
