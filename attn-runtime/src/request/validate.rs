//! Checks that a call's arguments agree with one another. Whether a kernel supports them is for the
//! rules to say.

use attn_spec::inputs::{Access, Method, Methods};
use attn_spec::{Dtype, Layout};

use super::extents::Extents;
use super::{Array, Request, Role, Sizes, Splits};
use crate::error::require;
use crate::{Result, invalid_argument};

pub(super) const AXES: &str = "as [batch, sequence, heads, dim]";

impl Request {
    /// Everything but where the buffers are and what is written. `given` is what [`Self::given`] gives.
    pub(crate) fn validate_inputs(&self, given: Methods) -> Result<Sizes> {
        let sizes = self.sizes();
        self.check_k_rope()?;
        self.check_shapes(&sizes)?;
        self.check_bias_and_masks(&sizes)?;
        self.check_d_bias()?;
        self.check_scales()?;
        self.check_options()?;
        self.check_methods(given)?;
        for (role, array) in self.arrays.iter().filter(|(role, _)| role.access() == Access::Read) {
            self.checked_len(role, array, &sizes)?;
        }
        Ok(sizes)
    }

    pub(crate) fn validate(&self, given: Methods) -> Result<Sizes> {
        let sizes = self.validate_inputs(given)?;
        let [q, k, v] = [&self.q, &self.k, &self.v].map(|operand| operand.geometry.shape());
        let out = self.out_shape();
        for ((name, operand), expected) in self.tensors().zip([out, q, k, v, out, q, k, v]) {
            let shape = operand.geometry.shape();
            require!(shape == expected, "{name} is {shape:?}, and must be {expected:?} {AXES}");
        }
        require!(
            self.out.dtype == Dtype::E4m3 || !given.contains(Method::OutScale),
            "out_scale is for an e4m3 output, and this one is {}",
            self.out.dtype
        );
        let is_backward = self.gradients.is_some();
        if is_backward {
            self.check_backward()?;
        }

        let mut extents = Extents::default();
        self.tensors().enumerate().try_for_each(|(index, (name, operand))| {
            extents.add_tensor(name, operand, if is_backward { index > 4 } else { index == 0 })
        })?;
        self.d_bias().map_or(Ok(()), |d_bias| extents.add_tensor("d_bias", d_bias, true))?;
        self.add_optional_inputs(&mut extents)?;
        for (role, array) in self.arrays.iter() {
            let is_written = match role.access() {
                Access::Read => false,
                Access::Saved => !is_backward,
                Access::Statistic | Access::Scratch => true,
                Access::Upstream => {
                    require!(is_backward, "{} needs a backward call", role.name());
                    false
                }
                Access::Gradient => {
                    let lacking = role.methods().iter().find(|&&method| !given.contains(method));
                    require!(
                        is_backward && lacking.is_none(),
                        "{} needs a backward call{}",
                        role.name(),
                        lacking
                            .map(|method| format!(" with {}", method.name()))
                            .unwrap_or_default()
                    );
                    true
                }
            };
            let len = self.checked_len(role, array, &sizes)?;
            extents.add_array(role, Array { len, ..*array }, is_written)?;
        }
        Ok(sizes)
    }

    /// For sorting the call's tiles into `buffer`, which needs none of what the call writes.
    pub(crate) fn validate_sorting(&self, given: Methods, buffer: Array) -> Result<Sizes> {
        let (sizes, mut extents) = (self.validate_inputs(given)?, Extents::default());
        extents.add_array(Role::SortedTiles, buffer, true)?;
        self.add_optional_inputs(&mut extents)?;
        let mut read = self.arrays.iter().filter(|(role, _)| role.access() == Access::Read);
        read.try_for_each(|(role, array)| extents.add_array(role, *array, false))?;
        Ok(sizes)
    }

    fn add_optional_inputs(&self, extents: &mut Extents) -> Result<()> {
        self.k_rope.iter().try_for_each(|rope| extents.add_tensor("k_rope", rope, false))?;
        self.bias.iter().try_for_each(|bias| extents.add_tensor("the bias", bias, false))?;
        for (name, mask) in self.masks() {
            extents.add_read(name, mask.address, mask.geometry.span(), 1)?;
        }
        for (name, input) in self.inputs.iter() {
            let element = input.element().bytes() as u64;
            extents.add_read(name, input.address, input.elements() as u64, element)?;
        }
        Ok(())
    }

    /// A method gives all of its arrays, and agrees with what the call says of its option.
    fn check_methods(&self, given: Methods) -> Result<()> {
        for method in given.iter() {
            for role in Role::ALL {
                require!(
                    self.arrays.has(role)
                        || role.access() != Access::Read
                        || !role.methods().contains(&method),
                    "`{}` needs {}",
                    method.name(),
                    role.name()
                );
            }
        }
        for method in given.at_odds_with(&self.options.chosen).iter() {
            let (name, key) = (method.name(), method.key());
            if let Some(value) = method.value() {
                return Err(invalid_argument(format!(
                    "`{name}` goes with `{key}: {value}`, and with no other {key}"
                )));
            }
        }
        Ok(())
    }

    fn check_shapes(&self, sizes: &Sizes) -> Result<()> {
        let [q, k, v] = [&self.q, &self.k, &self.v].map(|operand| operand.geometry.shape());
        require!(
            k[..3] == v[..3],
            "k and v may differ only in head dim, and are {k:?} and {v:?} {AXES}"
        );
        require!(self.k.dtype == self.v.dtype, "k is {} and v is {}", self.k.dtype, self.v.dtype);
        let is_paged = sizes.layout == Layout::Paged;
        require!(
            (is_paged || q[0] == k[0]) && (q[3] == k[3] || self.k_rope.is_some()),
            "q and k must agree in {}head dim, and are {q:?} and {k:?} {AXES}",
            if is_paged { "" } else { "batch and " }
        );
        require!(q[2].is_multiple_of(k[2]), "q's {} heads are no multiple of k's {}", q[2], k[2]);
        if !sizes.is_packed() {
            return Ok(());
        }

        require!(
            q[0] == 1,
            "packed queries are [tokens, heads, dim], and these have a batch of {}",
            q[0]
        );
        require!(
            self.len_of(Role::QStarts) > 0,
            "cu_seqlens_q is empty; even no sequences need its 0"
        );
        require!(
            self.arrays.has(Role::KvLens) == is_paged
                && self.arrays.has(Role::KvStarts) != is_paged,
            "packed keys need cu_seqlens_kv, and paged ones kv_lens with a block table"
        );
        require!(
            !is_paged || k[1] > 0,
            "a page must hold a key, and k is {k:?} as [pages, page size, heads, dim]"
        );
        require!(
            self.options.max_q_len != Some(0) || q[1] == 0,
            "max_q_len is 0, and there are {} queries",
            q[1]
        );
        Ok(())
    }

    fn check_k_rope(&self) -> Result<()> {
        let Some(k_rope) = &self.k_rope else { return Ok(()) };
        let [q, k, v, rope] = [&self.q, &self.k, &self.v, k_rope].map(|one| one.geometry.shape());
        require!(
            k[..3] == rope[..3],
            "k and k_rope may differ only in head dim, and are {k:?} and {rope:?} {AXES}"
        );
        require!(
            k_rope.dtype == self.k.dtype,
            "k is {} and k_rope is {}",
            self.k.dtype,
            k_rope.dtype
        );
        let [q, k, v, rope] = [q[3], k[3], v[3], rope[3]];
        require!(
            k == v,
            "with k_rope, k is the latent part of the keys and has v's head dim, and those are {k} and {v}"
        );
        require!(rope > 0, "k_rope has a head dim of 0; leave it out");
        require!(
            q.checked_sub(k) == Some(rope),
            "q's head dim is {q}, and must be the sum of k's {k} and k_rope's {rope}"
        );
        Ok(())
    }

    fn check_scales(&self) -> Result<()> {
        let has_blocks = self.arrays.has(Role::QBlockScales);
        for (name, operand, role, block_role) in [
            ("q", &self.q, Role::QScale, Role::QBlockScales),
            ("k", &self.k, Role::KScale, Role::KBlockScales),
            ("v", &self.v, Role::VScale, Role::VBlockScales),
        ] {
            let (is_fp8, scale) = (operand.dtype == Dtype::E4m3, role.name());
            let given = [role, block_role].map(|role| self.arrays.has(role));
            require!(
                is_fp8 || given == [false; 2],
                "{scale} is for e4m3, and {name} is {}",
                operand.dtype
            );
            require!(
                !is_fp8 || given == [!has_blocks, has_blocks],
                "{name} is e4m3, and needs {scale}: by head or by block, like the other tensors"
            );
        }
        Ok(())
    }

    pub(super) fn check_options(&self) -> Result<()> {
        let options = &self.options;
        if let Some(scale) = options.scale {
            require!(
                (0.0..1e38).contains(&scale.abs()),
                "the scale is {scale:e}, and must be finite and below 1e38"
            );
        }
        if let Some(cap) = options.softcap {
            let ratio = (self.scale() / f64::from(cap)) as f32;
            require!(
                cap.is_normal()
                    && cap > 0.0
                    && cap < 1e38
                    && (ratio.is_normal() || self.scale() == 0.0),
                "the softcap is {cap:e}, and must be positive, and within 1e38 of both 1 and the scale"
            );
        }
        if let Some(dropout) = options.dropout {
            let chance = dropout.probability;
            require!(
                (0.0..1.0).contains(&chance),
                "the dropout is {chance}, and must be from 0 to below 1"
            );
        }
        require!(
            options.dropout.is_some() || !self.arrays.has(Role::DropoutState),
            "`dropout_state` needs `dropout`, which gives the probability"
        );
        match options.splits {
            Some(Splits::Count(count)) => require!(count > 0, "the keys cannot be in 0 splits"),
            Some(Splits::Size(keys)) => require!(
                keys > 0 && keys < 1 << 30 && keys.is_multiple_of(128),
                "the split size is {keys}, and must be a positive multiple of 128 below 2^30"
            ),
            _ => {}
        }
        Ok(())
    }
}
