# From a folder of LibriSpeech, such as train-clean-100, to a data directory with features and
# CMVN, and a pack to train on:
#
#   make -f recipes/librispeech/Makefile -j 8 CORPUS=LibriSpeech/train-clean-100 OUT=exp/train
#
# A second make does nothing, and one that was killed goes on where it stopped.

CORPUS ?= $(error Name the corpus: make CORPUS=DIR)
OUT ?= build/librispeech
PARTS ?= 8
# The command and its feature options, such as: mfcc --num-ceps 20
FEATURES ?= fbank

$(if $(filter-out 1,$(words $(OUT))),$(error make needs an OUT without spaces))
HERE := $(dir $(lastword $(MAKEFILE_LIST)))
quote = '$(subst ','\'',$1)'
corpus := $(call quote,$(if $(filter command% environment%,$(origin CORPUS)),$(value CORPUS),$(CORPUS)))
out := $(call quote,$(OUT))
extract := featkit $(FEATURES) --data-dir $(out)/data --feat-dir $(out)/feats --parts $(PARTS)
settings := $(call quote,$(corpus) $(extract) $(shell featkit $(FEATURES) --print-config | cksum))
parts := $(addprefix $(OUT)/done/part-,$(shell seq $(PARTS)))

$(OUT)/pack/manifest.json: $(OUT)/data/feats.scp
	featkit pack $(out)/data $(out)/pack

$(OUT)/data/feats.scp: $(parts)
	$(extract)
	@touch $(out)/data/feats.scp

# featkit skips a part that is up to date, so these may run more often than they need to.
$(parts): $(OUT)/done/part-%: $(OUT)/done/lists
	$(extract) --part $*
	@touch $(out)/done/part-$*

$(OUT)/done/lists:
	@mkdir -p $(out)/done
	$(call quote,$(HERE)prepare.sh) $(corpus) $(out)/data
	@printf '%s\n' $(settings) > $(out)/done/lists

# Everything is looked at again if the settings or the corpus have changed, or an archive has gone.
# The corpus's files are no prerequisites, since make cannot name one with a space.
changes := $(shell printf '%s\n' $(settings) | cmp -s - $(out)/done/lists && \
  find -L $(corpus) -samefile $(out) -prune -o -cnewer $(out)/done/lists -print 2>&1 | head -n 1 \
  || echo settings)
lost := $(foreach done,$(wildcard $(parts)),$(if \
  $(wildcard $(OUT)/feats/raw_*.$(lastword $(subst -, ,$(done))).ark),,$(done)))
ifneq ($(strip $(changes) $(lost)),)
.PHONY: $(OUT)/done/lists
endif
