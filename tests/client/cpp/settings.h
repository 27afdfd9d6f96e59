// The programs' arguments, which are NAME=VALUE.
#pragma once

#include <evenstep/client.h>

#include <map>
#include <sstream>

class Settings {
 public:
  Settings(int argc, char** argv) {
    for (int at = 1; at < argc; ++at) {
      const std::string word = argv[at];
      values_[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
    }
  }

  std::optional<std::string> Text(const std::string& name) const {
    return values_.count(name) ? std::optional(values_.at(name)) : std::nullopt;
  }

  std::optional<double> Number(const std::string& name) const {
    return Text(name) ? std::optional(std::stod(*Text(name))) : std::nullopt;
  }

  template <typename Item>
  std::vector<Item> List(const std::string& name) const {
    std::istringstream words(Text(name).value_or(""));
    std::vector<Item> items;
    for (Item item; words >> item;) items.push_back(item);
    return items;
  }

  evenstep::ClientOptions Client() const {
    return {List<std::string>("addresses"), Number("timeout"), Text("token"), Text("pinned_policy_id"), false,
            Text("tls_ca"), Text("tls_cert"), Text("tls_key"), Text("tls_server_name"), Text("policy")};
  }

  // Each camera sees 6x5 pixels whose bytes count up from the length of its name. With `bgr`, the same picture comes
  // as OpenCV would hold it, with padded rows.
  evenstep::Observation Observation() const {
    evenstep::Observation observation;
    observation.prompt = Text("prompt");
    const bool bgr = Text("bgr").has_value();
    for (const std::string& name : List<std::string>("cameras")) {
      std::uint8_t pixels[5 * 20] = {};
      for (int at = 0; at < 90; ++at) {
        pixels[bgr ? at / 18 * 20 + at % 18 / 3 * 3 + 2 - at % 3 : at] = name.size() + 2 * at;
      }
      observation.images[name] =
          bgr ? evenstep::Image::FromBgr(pixels, 6, 5, 20) : evenstep::Image::FromRgb(pixels, 6, 5);
    }
    observation.state.values = List<double>("state");
    for (const std::string& name : List<std::string>("columns")) observation.state.columns[name] = List<double>(name);
    return observation;
  }

 private:
  std::map<std::string, std::string> values_;
};
