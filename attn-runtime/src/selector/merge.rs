//! Choosing the kernel for a merge, or for its backward pass.

use attn_spec::rules::{Facts, Quantity};
use attn_spec::{Choice, Config, Kernel};

use super::Selector;
use crate::Result;
use crate::request::{MergeBackwardRequest, MergeRequest, describe_operands};

impl Selector {
    /// Any kernel that writes such an output can merge two.
    pub(crate) fn select_merge(&self, request: &MergeRequest) -> Result<&Choice> {
        request.validate()?;
        let describe = |facts: &mut Facts| describe_operands(request.operands(), facts);
        self.select_for_rows_of(request, |config| request.needed(config), describe)
    }

    /// Those among them that have `backward` can also differentiate that.
    pub(crate) fn select_merge_backward(&self, request: &MergeBackwardRequest) -> Result<&Choice> {
        request.validate()?;
        let describe = |facts: &mut Facts| {
            describe_operands(request.operands(), facts);
            facts.set(Quantity::IsMergeBackward, 1);
        };
        self.select_for_rows_of(&request.forward(), |config| request.needed(config), describe)
    }

    fn select_for_rows_of(
        &self,
        merge: &MergeRequest,
        needed: impl Fn(&Config) -> Config,
        describe: impl Fn(&mut Facts),
    ) -> Result<&Choice> {
        let describe = |_: &Kernel, facts: &mut Facts| {
            describe(facts);
            facts.set(Quantity::Count, merge.rows());
        };
        let plain = || Config::new(merge.out.dtype, merge.width().into());
        (self.dispatch.select(|config| needed(config) == *config, describe))
            .ok_or_else(|| self.refusal(plain(), &needed, describe))
    }
}
