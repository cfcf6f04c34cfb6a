#include "xray/leaks/leak_search.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "xray/report/reading_causes.hpp"
#include "xray/support/require.hpp"

namespace xray::detail {
namespace {

/// A large batch gets about this many backward passes. The first ones find which sequences leak at
/// all. The remaining ones, at least kFewestCuts, test for leaks from future tokens.
constexpr int kPassBudget = 12;
constexpr int kFewestCuts = 4;

/// Gradient that arrived at one place.
struct Hit {
  int forward;
  int place;
  int owner;
  double square;
};

/// The places of one sequence in one lane. Lanes are parts of the batch between which no gradient
/// passes, so one backward pass can test a piece of each. Every row is a lane once rows are shown
/// to be independent; until then the whole batch is one.
struct Piece {
  int sequence = kNobody;
  int lane = 0;
  std::vector<int> places;
  bool reaches_others = false;
};

/// Pieces that are tested in the same backward passes.
using Round = std::vector<Piece*>;

int passes_for(const std::vector<uint32_t>& codes) {
  return codes.empty() ? 0 : static_cast<int>(std::bit_width(codes.back()));
}

/// Picks at most `count` candidates: the first, and others at an odd stride from a start that
/// differs by sequence. An even stride could hit only the ends of blocks, and miss a leak in them.
std::vector<int> spread(const std::vector<int>& candidates, int count, int sequence) {
  const int size = static_cast<int>(candidates.size());
  if (size <= count) return candidates;
  const int stride = ((size - 1) / (count - 1) - 1) | 1;
  const int start = 1 + sequence % (size - 1 - stride * (count - 2));
  std::vector<int> chosen{candidates.front()};
  for (int k = 0; k + 1 < count; ++k) chosen.push_back(candidates[start + k * stride]);
  return chosen;
}

class Search {
 public:
  Search(const LeakBatch& batch, const std::deque<Rows>& forwards, int forward,
         std::span<const double> signal, const GatedPass& pass, LeakTally& tally)
      : batch_(batch),
        forwards_(forwards),
        forward_(forward),
        rows_(forwards[forward]),
        signal_(signal),
        pass_(pass),
        tally_(tally),
        largest_(batch.size()),
        own_(batch.size()),
        suspect_(batch.size()) {}

  void run() {
    for (int place = 0; place < rows_.size(); ++place) {
      if (!std::isfinite(signal_[place])) throw NoReading{reading_cause::not_finite()};
      if (!sends(place)) continue;
      double& largest = largest_[rows_.owner[place]];
      if (largest == 0) senders_.push_back(rows_.owner[place]);
      largest = std::max(largest, signal_[place]);
    }
    if (senders_.empty()) return;

    const bool clean = screen();
    lanes_are_rows_ = (!clean || batch_.maps_tokens()) && rows_are_apart();
    std::vector<Piece> pieces = make_pieces();
    if (!clean) measure(pieces);
    for (const int sequence : senders_) {
      if (own_[sequence] == 0) throw NoReading{leak_cause::cut_off(sequence)};
      tally_.own[sequence] += own_[sequence];
    }

    const auto rounds =
        make_rounds(pieces, [](const Piece& piece) { return piece.reaches_others; });
    const int budget = std::max(kFewestCuts, kPassBudget - screenings_);
    const int cuts = batch_.cuts_everywhere()
                         ? rows_.size()
                         : std::max(2, budget / static_cast<int>(rounds.size()));
    for (const Round& round : rounds) cut(round, cuts);
    if (batch_.maps_tokens()) map_tokens();
    if (!tally_.tokens_mix) send_last_tokens(pieces);
  }

 private:
  bool sends(int place) const { return rows_.owner[place] != kNobody && signal_[place] > 0; }
  int lane_of(int place) const { return lanes_are_rows_ ? place / rows_.length : 0; }

  /// A power of two that brings a sequence's signal near 1, so that small leaks do not underflow.
  double scale(int sequence) const { return std::ldexp(1.0, -std::ilogb(largest_[sequence])); }
  double unscaled(const Hit& hit, int reader) const {
    return hit.square / scale(reader) / scale(reader);
  }

  /// One backward pass, with the signal let through at the places where `open` holds.
  std::vector<Hit> send(const std::function<bool(int)>& open) {
    std::vector<double> gate(rows_.size());
    for (int place = 0; place < rows_.size(); ++place) {
      if (sends(place) && open(place)) gate[place] = scale(rows_.owner[place]);
    }
    ++tally_.passes[forward_];
    std::vector<Hit> hits;
    for (const Arrival& arrival : pass_(gate)) {
      const Rows& rows = forwards_.at(arrival.forward);
      require(arrival.norms.size() == rows.owner.size(), "a gated pass must give one norm per id");
      for (int place = 0; place < rows.size(); ++place) {
        const double norm = arrival.norms[place];
        if (!std::isfinite(norm)) throw NoReading{reading_cause::not_finite()};
        if (norm > 0) hits.push_back({arrival.forward, place, rows.owner[place], norm * norm});
        tally_.tokens_mix |= norm > 0 && (arrival.forward != forward_ || gate[place] == 0);
      }
    }
    return hits;
  }

  /// Sends the signal of several sequences at a time. Returns true if it never arrived outside
  /// them, and otherwise marks as a suspect each sequence that could have sent it.
  bool screen() {
    const std::vector<uint32_t> codes = separating_codes(senders_.size());
    screenings_ = passes_for(codes);
    std::vector<uint32_t> code(batch_.size());
    for (size_t k = 0; k < codes.size(); ++k) code[senders_[k]] = codes[k];
    const auto code_of = [&](int owner) { return owner == kNobody ? 0 : code[owner]; };

    std::map<int, uint32_t> reached_in;
    for (uint32_t bit = 1; bit < 1U << screenings_; bit <<= 1) {
      for (const int sequence : senders_) {
        if (code[sequence] & bit) own_[sequence] = 0;
      }
      for (const Hit& hit : send([&](int place) { return code[rows_.owner[place]] & bit; })) {
        if (code_of(hit.owner) & bit) {
          own_[hit.owner] += unscaled(hit, hit.owner);
        } else {
          reached_in[hit.owner] |= bit;
        }
      }
    }
    for (const auto& [target, bits] : reached_in) {
      for (const int sequence : senders_) {
        const uint32_t telling = code[sequence] & ~code_of(target);
        if (sequence != target && (telling & ~bits) == 0) suspect_[sequence] = true;
      }
    }
    // Leaks that cancel in some pass can clear every sequence. Then suspect all of them.
    if (!reached_in.empty() && std::ranges::count(suspect_, true) == 0) suspect_.flip();
    return reached_in.empty();
  }

  /// Whether no gradient passes between rows, tested as screen() tests sequences.
  bool rows_are_apart() {
    const std::vector<uint32_t> codes = separating_codes(rows_.size() / rows_.length);
    if (codes.size() == 1) return false;
    for (uint32_t bit = 1; bit < 1U << passes_for(codes); bit <<= 1) {
      const auto open = [&](int place) { return (codes[place / rows_.length] & bit) != 0; };
      for (const Hit& hit : send(open)) {
        if (hit.forward != forward_ || !open(hit.place)) return false;
      }
    }
    return true;
  }

  std::vector<Piece> make_pieces() const {
    std::map<std::pair<int, int>, size_t> index;
    std::vector<Piece> pieces;
    for (int place = 0; place < rows_.size(); ++place) {
      const int owner = rows_.owner[place];
      if (owner == kNobody || largest_[owner] == 0) continue;
      const auto [found, added] = index.try_emplace({lane_of(place), owner}, pieces.size());
      if (added) pieces.push_back({owner, lane_of(place)});
      pieces[found->second].places.push_back(place);
    }
    return pieces;
  }

  /// The pieces that need not be `alone` share the first round. Later rounds have one per lane.
  static std::vector<Round> make_rounds(std::vector<Piece>& pieces,
                                        const std::function<bool(const Piece&)>& alone) {
    std::vector<Round> rounds(1);
    std::map<int, size_t> taken;
    for (Piece& piece : pieces) {
      const size_t round = alone(piece) ? ++taken[piece.lane] : 0;
      if (round == rounds.size()) rounds.emplace_back();
      rounds[round].push_back(&piece);
    }
    return rounds;
  }

  /// Sends each suspect's signal alone in its lane, which gives its exact row of the matrix.
  void measure(std::vector<Piece>& pieces) {
    std::ranges::fill(own_, 0);
    const auto rounds =
        make_rounds(pieces, [&](const Piece& piece) { return suspect_[piece.sequence]; });
    if (!rounds.front().empty()) {
      for (const Hit& hit : send([&](int place) { return !suspect_[rows_.owner[place]]; })) {
        if (hit.owner == kNobody || suspect_[hit.owner] || largest_[hit.owner] == 0) {
          throw NoReading{leak_cause::unsteady()};
        }
        own_[hit.owner] += unscaled(hit, hit.owner);
      }
    }
    for (const Round& round : std::span(rounds).subspan(1)) {
      std::vector<Piece*> reader_in(lane_of(rows_.size() - 1) + 1);
      for (Piece* piece : round) reader_in[piece->lane] = piece;
      const auto open = [&](int place) {
        const Piece* reader = reader_in[lane_of(place)];
        return reader != nullptr && reader->sequence == rows_.owner[place];
      };
      for (const Hit& hit : send(open)) {
        Piece* reader = reader_in[hit.forward == forward_ ? lane_of(hit.place) : 0];
        if (reader == nullptr) throw NoReading{leak_cause::unsteady()};
        account(*reader, hit);
      }
    }
  }

  void account(Piece& reader, const Hit& hit) {
    const double square = unscaled(hit, reader.sequence);
    if (hit.owner == reader.sequence) {
      own_[reader.sequence] += square;
    } else if (hit.owner == kNobody) {
      tally_.padding[reader.sequence] += square;
      tally_.evidence.note_padding(forwards_[hit.forward], hit.place, reader.sequence);
    } else {
      reader.reaches_others = true;
      const bool same_forward = hit.forward == forward_;
      const std::span<const int> in_row = places_in_row(reader, hit.place / rows_.length);
      const bool earlier = !same_forward || (!in_row.empty() && hit.place < in_row.back());
      const bool declared = earlier && batch_.may_attend(reader.sequence, hit.owner);
      LeakTally::Cell& cell = tally_.others[reader.sequence][hit.owner];
      cell.sum += square;
      cell.declared &= declared;
      if (declared) return;
      if (same_forward) {
        tally_.evidence.note_crossing(rows_, reader.sequence, in_row, hit.place);
      } else {
        tally_.evidence.note_carried(reader.sequence, hit.owner);
      }
    }
  }

  std::span<const int> places_in_row(const Piece& piece, int row) const {
    return {std::ranges::lower_bound(piece.places, row * rows_.length),
            std::ranges::lower_bound(piece.places, (row + 1) * rows_.length)};
  }

  /// Tests for leaks from the future, at up to `count` cuts in each piece: sends the signal of the
  /// tokens up to the cut, and sees whether any arrives after it. Earlier tokens are rightly
  /// reached, so each cut of a piece needs a pass of its own.
  void cut(const Round& round, int count) {
    std::vector<std::vector<int>> cuts;
    std::vector<int> piece_at(rows_.size(), kNobody);
    size_t passes = 0;
    for (const Piece* piece : round) {
      std::vector<int> candidates;
      for (const int place : piece->places) {
        piece_at[place] = static_cast<int>(cuts.size());
        if (sends(place) && place != piece->places.back()) candidates.push_back(place);
      }
      cuts.push_back(spread(candidates, count, piece->sequence));
      tally_.cut_everywhere &= cuts.back().size() == candidates.size();
      passes = std::max(passes, cuts.back().size());
    }

    for (size_t k = 0; k < passes; ++k) {
      const auto is_cut = [&](int piece) { return piece != kNobody && k < cuts[piece].size(); };
      const auto up_to_cut = [&](int at) {
        return is_cut(piece_at[at]) && at <= cuts[piece_at[at]][k];
      };
      // Pass 0 has tested the first token. Later passes leave its signal out, so that gradient
      // which arrives there shows that tokens mix.
      const auto open = [&](int at) {
        return up_to_cut(at) && (k == 0 || at != cuts[piece_at[at]].front());
      };
      struct Sides {
        double before = 0, after = 0;
        int last = 0;
      };
      std::vector<Sides> sides(round.size());
      for (const Hit& hit : send(open)) {
        if (hit.forward != forward_ || !is_cut(piece_at[hit.place])) continue;
        Sides& side = sides[piece_at[hit.place]];
        (up_to_cut(hit.place) ? side.before : side.after) += hit.square;
        side.last = std::max(side.last, hit.place);
      }
      for (size_t piece = 0; piece < round.size(); ++piece) {
        const auto& [before, after, last] = sides[piece];
        if (after == 0) continue;
        const int sequence = round[piece]->sequence;
        const double size = before > 0 ? std::sqrt(after / before) : 1;
        tally_.future[sequence] = std::max(tally_.future[sequence], size);
        const auto tracers_up_to = [&](int end) {
          return static_cast<int>(std::ranges::count_if(round[piece]->places, [&](int place) {
            return place > cuts[piece][k] && place <= end &&
                   batch_.sequence_of(rows_.ids[place]) != kNobody;
          }));
        };
        tally_.evidence.note_future(sequence, tracers_up_to(last), tracers_up_to(rows_.size()));
      }
    }
  }

  /// Sends only the last signal of each piece, to see whether it reaches any other token.
  void send_last_tokens(const std::vector<Piece>& pieces) {
    std::vector<bool> is_last(rows_.size());
    for (const Piece& piece : pieces) {
      const auto last = std::find_if(piece.places.rbegin(), piece.places.rend(),
                                     [&](int place) { return sends(place); });
      if (last != piece.places.rend()) is_last[*last] = true;
    }
    send([&](int place) { return is_last[place]; });
  }

  /// Fills the token map. Each pass sends the signal of one token in each lane.
  void map_tokens() {
    std::vector<std::vector<int>> lanes(lane_of(rows_.size() - 1) + 1);
    size_t passes = 0;
    for (int place = 0; place < rows_.size(); ++place) {
      if (!sends(place) || batch_.token_at(rows_, place) == kNobody) continue;
      lanes[lane_of(place)].push_back(place);
      passes = std::max(passes, lanes[lane_of(place)].size());
    }
    for (size_t k = 0; k < passes; ++k) {
      const auto gated_in = [&](int lane) { return k < lanes[lane].size() ? lanes[lane][k] : -1; };
      for (const Hit& hit : send([&](int place) { return gated_in(lane_of(place)) == place; })) {
        const int from = gated_in(hit.forward == forward_ ? lane_of(hit.place) : 0);
        const int into = batch_.token_at(forwards_[hit.forward], hit.place);
        if (from < 0 || into == kNobody) continue;
        tally_.token_map[batch_.token_at(rows_, from)][into] += unscaled(hit, rows_.owner[from]);
      }
    }
  }

  const LeakBatch& batch_;
  const std::deque<Rows>& forwards_;
  int forward_;
  const Rows& rows_;
  std::span<const double> signal_;
  const GatedPass& pass_;
  LeakTally& tally_;

  /// The sequences that have a signal.
  std::vector<int> senders_;
  /// Per sequence: its largest signal, and the squared norm that its signal brings to itself.
  std::vector<double> largest_;
  std::vector<double> own_;
  std::vector<bool> suspect_;
  int screenings_ = 0;
  bool lanes_are_rows_ = false;
};

}  // namespace

LeakTally::LeakTally(const LeakBatch& batch)
    : own(batch.size()), others(batch.size()), padding(batch.size()), future(batch.size()) {
  if (batch.maps_tokens()) token_map.assign(batch.tokens(), std::vector<double>(batch.tokens()));
}

std::vector<uint32_t> separating_codes(size_t items) {
  std::vector<uint32_t> codes;
  for (int bits = 1; codes.size() < items; ++bits) {
    codes.clear();
    for (uint32_t code = 1; code < 1U << bits && codes.size() < items; ++code) {
      if (std::popcount(code) == std::max(1, bits / 2)) codes.push_back(code);
    }
  }
  return codes;
}

void search_leaks(const LeakBatch& batch, const std::deque<Rows>& forwards, int forward,
                  std::span<const double> signal, const GatedPass& pass, LeakTally& tally) {
  Search(batch, forwards, forward, signal, pass, tally).run();
}

}  // namespace xray::detail
